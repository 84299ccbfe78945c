# Adapts a model of laptop size, in under a minute on one CPU core. It needs data.paths or data.pairs, and
#   train.init_from=THE_BASE
adapt:
  method: vq # its learning rate follows the base's size
data:
  seq_len: 128
train:
  init_from: ???
  steps: 100
  batch_size: 8
  reshard: false
loss: # at weights of 1, the concept losses leave vq a tenth of its gain
  ncp: 0
  vq: 0
optim:
  name: adamw
  weight_decay: 0 # decay would pull the trained codebooks towards zero
  warmup_steps: 10
log:
  validate_every: null
  attention_every: null
