recipes: small.yaml
rungs: [plain, ncp]
seeds: [1]
