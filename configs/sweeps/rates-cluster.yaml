# Tunes the learning rate of the three kinds of run in ladder-cluster, on a seed that the ladder does not use.
recipes: ncp-190m
set:
  checkpoint: {milestone_every: null, milestone_before_decay: false} # nothing branches from these runs
rungs: [plain, ncp, olmo3-adamw]
grid:
  optim.lr: [1e-3, 2e-3, 3.9e-3, 8e-3]
seeds: [0]
