model:
  width: 32
  heads: 2
  ffn_width: 88
  window: null
  encoder_layers: 2
  concept_layers: 1
  decoder_layers: 2
  segments: 2
  codes: 32
data:
  seq_len: 128
  paths:
  - /tmp/project/runs/speedrun/shards
train:
  batch_size: 8
  micro_batch_size: auto
  reshard: false
optim:
  lr: 0.056
  spike_sigmas: 6
checkpoint:
  every: null
  every_minutes: 5
  keep: 1
log:
  probe_every: null
  attention_every: null
