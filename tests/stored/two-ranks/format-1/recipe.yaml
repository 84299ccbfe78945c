run:
  name: tiny
  dir: /tmp/format-1/run
  seed: 0
model:
  vocab_size: 67
  width: 8
  heads: 2
  ffn_width: 11
  encoder_layers: 2
  concept_layers: 1
  decoder_layers: 2
  routes: all
  merge: softmax
  qk_norm: per_head
  chunk: 4
  segments: 2
  codes: 7
  window: 6
  full_attention_every: 4
  last_layer_full: null
  rope_base: 500000.0
  yarn: null
  mtp: false
  norm_eps: 1.0e-06
  init_std: null
data:
  paths:
  - /tmp/format-1/shards
  sources: {}
  mix: null
  mix_base: null
  mix_tokenizer: null
  weights: {}
  dtype: uint16
  seq_len: 18
  tokenizer: null
  held_out:
    paths: []
    sources: {}
    mix: null
    mix_base: null
    mix_tokenizer: null
    windows: 2
train:
  steps: 6
  stop_at: 3
  batch_size: 5
  micro_batch_size: null
  init_from: null
  init_with: weights
  start_step: 0
  skip_batches: []
  precision: auto
  compile: null
  recompute: none
  shard_size: null
  reshard: true
  timeout_minutes: 30.0
loss:
  ncp: 1.0
  vq: 1.0
  mtp: 0.3
  z: 1.0e-05
optim:
  name: muon
  lr: 0.005
  weight_decay: 0.1
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  muon_lr: null
  muon_weight_decay: null
  muon_momentum: 0.95
  muon_nesterov: true
  clip: 0.3
  schedule: cosine
  warmup_steps: 2
  rewarm_steps: 0
  schedule_steps: null
  final_lr_fraction: 0.1
  decay_fraction: 0.2
  spike_sigmas: 6.0
  spike_window: 128
checkpoint:
  every: null
  every_minutes: 30.0
  keep: 2
  milestone_every: null
log:
  every: 1
  validate_every: 3
  probe_every: 5000
  attention_every: null
  profile_at: null
  wandb_project: null
  wandb_entity: null
launch:
  nproc: null
  cpu_nproc: 1
