# NCP against a plain model of equal compute, and against routes alone: nine short runs for one GPU.
# The learning rate is not tuned.
recipes: ncp-gpu
rungs: [plain-equal-compute, plain-routes, ncp]
seeds: [1, 2, 3]
