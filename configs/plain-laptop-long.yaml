# The baseline for ncp-laptop-long, branched from runs/plain-laptop.
extends: ncp-laptop-long
model: # for `ncp plan`; a run takes its parent's
  encoder_layers: 0
  concept_layers: 0
  decoder_layers: 4
  routes: none
train:
  init_from: runs/plain-laptop
