# NCP at the size of OLMo-3-190M (190M parameters without the embedding, before the concept stack is added).
# It needs data.paths, with shards of the tokenizer below. Its baseline of equal compute is plain-190m.
#
# Batch, rate and warm-up follow Ai2's model ladder for N = 190M at 2048 tokens. They were fitted for AdamW,
# whose update size our Muon matches, and have not been tuned for NCP.
model:
  vocab_size: 100278
  width: 768
  heads: 12
  ffn_width: 3072
  encoder_layers: 6
  concept_layers: 4
  decoder_layers: 6
  segments: 6 # of 128 values each, as in the paper
  codes: 128
data:
  tokenizer: allenai/dolma2-tokenizer
  seq_len: 2048
train:
  steps: 8284 # 3.8B tokens: 20 for each parameter
  batch_size: 224 # 160 (N / 108M)^(2/3), rounded
  micro_batch_size: auto
loss: # the paper gives no weights; these are ours, see docs/architecture.md
  ncp: 1.0
  vq: 1.0
optim:
  lr: 3.9e-3 # 0.0047 (N / 108M)^(-1/3)
  warmup_steps: 414 # N tokens
  spike_sigmas: 6 # Ai2's guard against the spikes that repeated text causes
checkpoint: # to branch from
  milestone_every: 1000
  milestone_before_decay: true
log:
  validate_every: 250
