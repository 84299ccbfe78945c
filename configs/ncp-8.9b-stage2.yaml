# Stage 2 of the paper: 100B tokens of Dolmino, branched from stage 1 with its optimiser state.
# The paper gives no batch or learning rate for it. Both are inferred from OLMo-3's stage 2, which starts at
# 2.0712e-4 / 3e-4 of its stage 1 peak and decays linearly to zero.
extends: ncp-8.9b
data:
  mix: https://raw.githubusercontent.com/allenai/OLMo-core/843fe3d3ccf74cd3424eca0de5c4d3bfae288c91/src/olmo_core/data/mixes/OLMo-midtraining-mix-0625-100B.txt
train:
  init_from: runs/ncp-8.9b
  init_with: optimizer
  steps: 47684
  batch_size: 256
optim:
  lr: 4.1424e-5
  muon_lr: 2.0712e-4
  warmup_steps: 0
  schedule: linear
  schedule_steps: null
  final_lr_fraction: 0
checkpoint:
  milestone_every: 10000
