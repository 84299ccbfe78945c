# The size of the laptop sweeps and of docs/results.md: 0.3M tokens, in under a minute on one CPU core.
# It needs data.paths, with shards of a small vocabulary (ncp tokenize --train-vocab 1024).
model:
  width: 64
  heads: 2
  ffn_width: 176
  encoder_layers: 2
  concept_layers: 1
  decoder_layers: 2
  segments: 4
  codes: 32
  window: null
data:
  seq_len: 128
  held_out:
    windows: 128
train:
  steps: 300
  batch_size: 8
optim:
  lr: 4e-2
  warmup_steps: 15
checkpoint:
  every: 150
  keep: 1
log:
  validate_every: 30
  probe_every: 150
  attention_every: 15
