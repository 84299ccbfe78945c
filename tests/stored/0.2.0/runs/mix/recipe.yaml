run:
  name: later
  dir: /tmp/project/runs/mix
  seed: 0
model:
  vocab_size: 64
  width: 8
  heads: 2
  ffn_width: 8
  encoder_layers: 2
  concept_layers: 1
  decoder_layers: 1
  routes: all
  merge: softmax
  qk_norm: per_head
  chunk: 4
  segments: 2
  codes: 4
  window: 6
  full_attention_every: 4
  last_layer_full: null
  rope_base: 500000.0
  yarn: null
  mtp: false
  norm_eps: 1.0e-06
  init_std: null
  kv_heads: null
  head_dim: null
  pre_norm: false
  qkv_bias: false
  tie_embeddings: false
  llama3_rope: null
  grafted: false
  export_type: null
  parts: {}
data:
  paths: []
  sources:
    parts:
    - /tmp/project/shards/parts
    other:
    - /tmp/project/shards/other
  mix: null
  mix_base: null
  mix_tokenizer: null
  pairs: {}
  weights:
    parts: 1.0
    other: 2.0
  dtype: null
  seq_len: 16
  mask_documents: false
  eos_id: null
  tokenizer: null
  held_out:
    paths: []
    sources: {}
    mix: null
    mix_base: null
    mix_tokenizer: null
    windows: 6
train:
  steps: 4
  tokens: null
  stop_at: 2
  batch_size: 4
  micro_batch_size: null
  init_from: /tmp/project/runs/base
  init_with: optimizer
  trust_code: false
  start_step: 0
  data_offset: null
  skip_batches: []
  precision: auto
  kernels: auto
  compile: null
  recompute: none
  float8: false
  context_parallel: 1
  shard_size: null
  reshard: true
  timeout_minutes: 30.0
adapt:
  method: null
  method_lr: {}
  rank: null
  scale: 2.0
  targets:
  - query
  - key
  - value
  - output
  - gate
  - up
  - down
  general:
    paths: []
    sources: {}
    mix: null
    mix_base: null
    mix_tokenizer: null
    windows: 256
  suites: []
  tasks: []
  limit: null
  run_code: false
draft:
  layers: null
  block: 16
  context_layers: 5
  concept: true
  mixer_rank: 64
  mixer_group: 16
  candidates: 16
  selector_rank: 256
  anchors: 512
  labels: target
  slot_decay: 7.0
  selector_weight: 1.0
graft:
  routes: null
  concept_layers: null
  after: null
  frozen_steps: 0
  lr_multiplier: 10.0
loss:
  ncp: 1.0
  vq: 1.0
  mtp: 0.3
  z: 1.0e-05
  added: {}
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
  clip: 1.0
  schedule: cosine
  warmup_steps: 1
  rewarm_steps: 0
  schedule_steps: null
  final_lr_fraction: 0.1
  decay_fraction: 0.2
  spike_sigmas: null
  spike_window: 128
checkpoint:
  every: null
  every_minutes: 30.0
  keep: 1
  milestone_every: null
log:
  every: 1
  validate_every: 2
  probe_every: 5000
  attention_every: null
  profile_at: null
  wandb_project: null
  wandb_entity: null
eval:
  suites: []
  tasks: []
  every: null
  limit: null
  run_code: false
launch:
  nproc: null
  cpu_nproc: 1
  nodes: 1
  gpus: null
  gpu_type: null
  cpus_per_rank: null
  partition: null
  account: null
  time: null
  warning_minutes: null
  retries: 3
  setup: []
  options: []
  srun_options: []
  wrapper: null
