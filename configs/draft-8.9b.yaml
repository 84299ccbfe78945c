# The drafter of NCP-ArchPreview (arXiv 2609.10715), on the data of its second stage. Give the target:
#   train.init_from=FOLDER_OR_HUB_NAME[@REVISION]
# The sizes are those released. The paper gives no optimiser, so the learning rate and its warm-up are DFlash's.
extends: ncp-8.9b-stage2
draft:
  layers: 5
  block: 16
  anchors: 512
train:
  init_from: ???
  init_with: weights
  steps: 20000 # ours, with the batch: 10.5B tokens
  batch_size: 64
optim:
  name: adamw
  lr: 6e-4
  warmup_steps: 800
  schedule: cosine
checkpoint:
  milestone_every: null
