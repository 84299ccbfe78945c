# The smallest point of the paper's scaling study: width 1,408, layers 4/4/4, 5.645B tokens and 1e19 FLOPs.
# Those figures are second-hand, and the paper's validation set is unknown, so compare the gaps and not the losses.
# We count 1.3e19 FLOPs, of which the output layer has 0.5e19.
# The other sizes are ours, in the proportions of ncp-8.9b. The batch and the learning rate follow the rules in ncp-190m,
# and are not tuned. It needs data.paths, with shards of ncp-190m's tokenizer.
recipes: ncp-190m
set:
  checkpoint: {milestone_every: null, milestone_before_decay: false} # nothing branches from these runs
  model: {width: 1408, heads: 11, ffn_width: 3776, segments: 11, encoder_layers: 4, concept_layers: 4, decoder_layers: 4}
  train.tokens: 5.645e9
rungs: [plain-equal-compute, plain-routes, ncp]
seeds: [1]
