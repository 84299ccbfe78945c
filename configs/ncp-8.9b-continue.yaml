# Goes on with stage 1 from one of the authors' intermediate checkpoints. Each is a repository of its own:
#   train.init_from=ArchSpace-Collection/NCP_ArchPreview_dolma3_8.9B_Stage1_Step500000 train.start_step=500000
# The released weights come without optimiser state, so the learning rate climbs back to the schedule first.
# The authors' order of the data is not published: this run reads ours, from that step on.
extends: ncp-8.9b
train:
  init_from: ???
  start_step: ???
optim:
  rewarm_steps: 2000 # ours: as long as the first warm-up
