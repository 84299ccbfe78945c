# NCP against a plain model of equal compute, and against routes alone: a few minutes on one H100.
# The learning rate is not tuned.
recipes: ncp-gpu
rungs: [plain-equal-compute, plain-routes, ncp]
seeds: [1, 2, 3]
