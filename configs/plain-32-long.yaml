# After OLMo-3-7B's long-context stage: the baseline of ncp-8.9b-long, branched from plain-32-stage2.
extends: ncp-8.9b-long
model: # for `ncp plan`; a run takes its parent's
  encoder_layers: 0
  concept_layers: 0
  decoder_layers: 32
  routes: none
  window: 4095
train:
  init_from: runs/plain-32-stage2
optim:
  name: adamw
  lr: 2.0712e-4
