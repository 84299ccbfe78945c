# What `make demo` trains: about two minutes on two CPU cores.
model:
  width: 96
  heads: 3
  ffn_width: 256
  encoder_layers: 2
  concept_layers: 1
  decoder_layers: 2
  segments: 6
  codes: 32
  window: null
data:
  paths: [shards/demo]
  seq_len: 128
  held_out:
    windows: 64
train:
  steps: 400
  batch_size: 16
optim:
  lr: 2e-2
  warmup_steps: 20
checkpoint:
  every: 100
log:
  every: 10
  validate_every: 50
  attention_every: 50
launch:
  cpu_nproc: 2
