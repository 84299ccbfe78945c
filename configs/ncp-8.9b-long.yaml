# Long context for the paper's model, which the paper leaves open: 50B tokens of Longmino in rows of 65,536.
# It follows OLMo-3's third stage, whose learning rate is that at the start of its second. Ai2 packed whole documents
# by best fit, where a window of ours cuts them. Its baseline is plain-32-long.
extends: ncp-8.9b-stage2
model:
  yarn:
    factor: 8
data:
  mix: https://raw.githubusercontent.com/allenai/OLMo-core/20548a05bacde64fa2116756b5cc763b34c60d7b/src/olmo_core/data/mixes/OLMo-longmino-mix-0625.txt
  seq_len: 65536
  mask_documents: true
  held_out: # the ends of Longmino's shards, as the documents of the earlier stages' set are short
    mix: null
    mix_tokenizer: null
    windows: 128
train:
  init_from: runs/ncp-8.9b-stage2
  steps: 11921
  batch_size: 64
  context_parallel: 8
optim:
  warmup_steps: 200
checkpoint:
  milestone_every: 2000
log:
  validate_every: 500
