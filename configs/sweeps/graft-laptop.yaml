# graft-gpu cut down to about an hour on two CPU cores, for a base of 135M parameters.
# It needs train.init_from and data.paths.
recipes: graft
set:
  data.seq_len: 256
  data.held_out.windows: 32
  train.batch_size: 4
  train.steps: 40
  graft.frozen_steps: 4
  optim.warmup_steps: 4
  checkpoint.keep: 1
  log.every: 4
  log.validate_every: 20
variants:
  continued: {graft.routes: none, graft.concept_layers: 0}
  routes: {graft.routes: within, graft.concept_layers: 0}
  graft: {}
seeds: [1, 2, 3]
