recipes: model.yaml
set:
  train.steps: 16
  optim.warmup_steps: 0
  data.held_out.windows: 16
  log.validate_every: null
rungs:
- plain-equal-compute
- plain-routes
- ncp
grid:
  optim.lr:
  - 0.007
  - 0.014
  - 0.028
  - 0.056
  - 0.11
  - 0.23
  - 0.45
seeds:
- 0
