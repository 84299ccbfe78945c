# Adapts the released NCP-ArchPreview (arXiv 2609.10715). It needs data.pairs or data.paths, which
# adapt-8.9b-maths, -code and -knowledge add. The methods and data sets are the paper's. The checkpoint, the
# prompts, the batches and the learning rates are ours, and have not been tuned.
extends: ncp-8.9b # for the weights of the three losses
adapt:
  method: vq
  method_lr: {vq: 2e-4, lora: 2e-4, full: 1e-5}
  general: # the validation text of OLMo-3
    mix: https://raw.githubusercontent.com/allenai/OLMo-core/14fb4b3ce01fe09e560de78597c2566b700fe700/src/olmo_core/data/mixes/v3-small-ppl-validation.txt
    mix_base: https://olmo-data.org
    mix_tokenizer: dolma2-tokenizer
data:
  mix: null
  mix_base: null
  mix_tokenizer: null
  tokenizer: null # the model's own
  seq_len: 2048
  held_out:
    mix: null
    mix_tokenizer: null
train:
  init_from: ArchSpace-Collection/NCP_ArchPreview_dolma3_8.9B_Stage1
  steps: 1000
  batch_size: 128
  micro_batch_size: 1
optim:
  name: adamw
  weight_decay: 0 # decay would pull the trained codebooks towards zero
  warmup_steps: 30
  schedule_steps: null
checkpoint:
  every: 200
  milestone_every: null
log:
  validate_every: 200
