# The base model of the adaptation and drafter results: 2.9M tokens, in a quarter of an hour on one CPU core.
# It needs data.paths, with shards of a small vocabulary (ncp tokenize --train-vocab 1024).
model:
  width: 96
  heads: 3
  ffn_width: 256
  encoder_layers: 4
  concept_layers: 2
  decoder_layers: 4
  segments: 6
  codes: 32
  window: null
data:
  seq_len: 128
train:
  steps: 1400
  batch_size: 16
optim:
  lr: 6e-3
  warmup_steps: 50
checkpoint:
  every: 200
  keep: 1
log:
  validate_every: 200
  probe_every: null
  attention_every: null
