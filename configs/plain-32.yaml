# After OLMo-3-7B's stage 1, the paper's main baseline. It has the token layers of ncp-8.9b, and skips spikes as Ai2 did.
# The schedule differs: this is one cosine over the run, where Ai2 began a cosine over 5T tokens and then went on
# with a half cosine towards 7T. The order of the data is ours.
# It differs from ncp-8.9b in optimiser and initialisation too; `ncp sweep` has baselines that do not.
extends: ncp-8.9b
model:
  encoder_layers: 0
  concept_layers: 0
  decoder_layers: 32
  routes: none
  window: 4095 # OLMo-3's 4096 counts the token itself
  init_std: 0.02
train:
  steps: 1413822 # 5.93T tokens
optim:
  name: adamw
  lr: 3e-4
  schedule_steps: null
