# After OLMo-3-7B's stage 2: the baseline of ncp-8.9b-stage2, branched from plain-32.
extends: ncp-8.9b-stage2
model: # for `ncp plan`; a run takes its parent's
  encoder_layers: 0
  concept_layers: 0
  decoder_layers: 32
  routes: none
  window: 4095
train:
  init_from: runs/plain-32
optim:
  name: adamw
  lr: 2.0712e-4
