# Stage 1 of NCP-ArchPreview (arXiv 2609.10715). Values are the paper's or the released config's, except
# those marked as inferred, which come from the authors' public training script.
# Its baselines are plain-32, plain-34 and plain-40.
model:
  vocab_size: 100278
  width: 4096
  heads: 32
  ffn_width: 11008
  encoder_layers: 16
  concept_layers: 8
  decoder_layers: 16
  segments: 32
  codes: 128
  window: 4096
  merge: raw_logits # as released; the paper's text has a softmax
  qk_norm: full # as released; watch attention/max_logit, which per_head keeps in bounds under Muon
data: # Dolma 3, from Ai2's public host. For a long run, copy it and point mix_base at the copy.
  mix: https://raw.githubusercontent.com/allenai/OLMo-core/e71c47f749e7efe19650e45cb067af53b27be169/src/olmo_core/data/mixes/OLMo-mix-0625-official.txt
  mix_base: https://olmo-data.org
  mix_tokenizer: allenai/dolma3-tokenizer
  tokenizer: allenai/dolma2-tokenizer
  dtype: uint32
  seq_len: 8192
  held_out:
    mix: https://raw.githubusercontent.com/allenai/OLMo-core/14fb4b3ce01fe09e560de78597c2566b700fe700/src/olmo_core/data/mixes/v3-small-ppl-validation.txt
    mix_tokenizer: dolma2-tokenizer
train:
  steps: 1366138 # 5.73T tokens
  batch_size: 512
  micro_batch_size: auto
loss: # inferred: weights of 1 beside a next-token loss that is summed over 8192 tokens
  ncp: 1.220703125e-4
  vq: 1.220703125e-4
optim:
  lr: 6e-5
  warmup_steps: 2000
  schedule: cosine
  schedule_steps: 1430512
  final_lr_fraction: 0.1
  # Inferred: Megatron's Muon lacks our factor of 0.2, so its 6e-5 is our 3e-4, with learning rate x decay unchanged.
  muon_lr: 3e-4
  muon_weight_decay: 0.02
  muon_momentum: 0.9
  muon_nesterov: false
  spike_sigmas: 6 # ours: Ai2's guard against the spikes that repeated text causes in this data
checkpoint:
  milestone_every: 50000
log:
  validate_every: 1000
