# NCP at the size of OLMo-3-1B, with the rules and sources given in ncp-190m, for N = 1.28B.
# It needs data.paths. Its baseline of equal compute is plain-1b.
extends: ncp-190m
model:
  width: 2048
  heads: 16
  ffn_width: 8192
  encoder_layers: 8
  concept_layers: 4
  decoder_layers: 8
  segments: 16
train:
  steps: 15024 # 25.6B tokens
  batch_size: 832
optim:
  lr: 2.06e-3
  warmup_steps: 751
checkpoint:
  milestone_every: 2000
log:
  validate_every: 500
