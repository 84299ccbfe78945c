# ncp-8.9b-long at laptop size: it takes runs/ncp-laptop from 128 to 1,024 tokens, in about a minute.
# It needs data.paths. Its baseline is plain-laptop-long.
extends: ncp-laptop
model:
  yarn:
    factor: 8
data:
  seq_len: 1024
  mask_documents: true
  held_out:
    windows: 64
train:
  init_from: runs/ncp-laptop
  init_with: optimizer
  steps: 100
  batch_size: 4
optim:
  lr: 1e-2
  warmup_steps: 5
  schedule: linear
  final_lr_fraction: 0
log:
  validate_every: 25
