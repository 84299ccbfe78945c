# The size of ladder-gpu, a short sweep for one GPU: 12M parameters and 39M tokens.
# It needs data.paths, with shards of a small vocabulary (ncp tokenize --train-vocab 8192).
model:
  width: 256
  heads: 4
  ffn_width: 688
  encoder_layers: 4
  concept_layers: 2
  decoder_layers: 4
  segments: 4
  codes: 128
  window: null
data:
  seq_len: 1024
  held_out:
    windows: 512
train:
  steps: 600
  batch_size: 64
  micro_batch_size: auto
optim:
  lr: 1e-2
  warmup_steps: 30
checkpoint:
  keep: 1
log:
  every: 25
  validate_every: 25
  probe_every: null
  attention_every: null
