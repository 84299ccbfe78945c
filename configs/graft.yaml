# Adds routes and a concept stack to a plain model, and trains the whole on 0.5B tokens. It needs data.paths, and
#   train.init_from=HuggingFaceTB/SmolLM2-135M
# With that base it fits one 24 GB GPU. docs/results.md says how the values were chosen.
graft:
  routes: all
  frozen_steps: 200
  lr_multiplier: 10
data:
  seq_len: 2048
train:
  init_from: ???
  steps: 2000
  batch_size: 128
  micro_batch_size: auto
loss:
  z: 0 # the base may not have been trained with it
optim:
  name: adamw
  lr: 1e-4
  weight_decay: 0
  warmup_steps: 100
  spike_sigmas: 6
checkpoint:
  every: 250
log:
  validate_every: 100
  probe_every: 500
