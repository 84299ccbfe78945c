# The baseline for ncp-laptop, with its token layers. All else is the same.
extends: ncp-laptop
model:
  encoder_layers: 0
  concept_layers: 0
  decoder_layers: 4
  routes: none
