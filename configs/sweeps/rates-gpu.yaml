# Learning rates for ladder-gpu, on a seed that it does not use.
recipes: ncp-gpu
rungs: [plain-equal-compute, ncp]
grid:
  optim.lr: [5e-3, 1e-2, 2e-2]
seeds: [0]
