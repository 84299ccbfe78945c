# Plain against NCP at four budgets and five sizes each: 40 runs. The batch is the same in all, and each size's learning rate
# follows the rule in ncp-190m, for its token layers. Neither has been tuned.
recipes: ncp-190m
rungs: [plain, ncp]
set:
  checkpoint: {milestone_every: null, milestone_before_decay: false} # nothing branches from these runs
  train.batch_size: 128
variants:
  w256:
    model: {width: 256, heads: 4, ffn_width: 1024, segments: 2, encoder_layers: 2, concept_layers: 1, decoder_layers: 2}
    optim.lr: 7.2e-3
  w384:
    model: {width: 384, heads: 6, ffn_width: 1536, segments: 3, encoder_layers: 4, concept_layers: 2, decoder_layers: 4}
    optim.lr: 5.8e-3
  w512:
    model: {width: 512, heads: 8, ffn_width: 2048, segments: 4, encoder_layers: 4, concept_layers: 2, decoder_layers: 4}
    optim.lr: 5.1e-3
  w640:
    model: {width: 640, heads: 10, ffn_width: 2560, segments: 5, encoder_layers: 6, concept_layers: 3, decoder_layers: 6}
    optim.lr: 4.3e-3
  w768:
    model: {width: 768, heads: 12, ffn_width: 3072, segments: 6, encoder_layers: 6, concept_layers: 3, decoder_layers: 6}
    optim.lr: 3.9e-3
  w1024:
    model: {width: 1024, heads: 16, ffn_width: 4096, segments: 8, encoder_layers: 8, concept_layers: 4, decoder_layers: 8}
    optim.lr: 3.1e-3
  w1280:
    model: {width: 1280, heads: 20, ffn_width: 5120, segments: 10, encoder_layers: 8, concept_layers: 4, decoder_layers: 8}
    optim.lr: 2.7e-3
  w1536:
    model: {width: 1536, heads: 24, ffn_width: 6144, segments: 12, encoder_layers: 10, concept_layers: 5, decoder_layers: 10}
    optim.lr: 2.3e-3
flops:
  5e17: [w256, w384, w512, w640, w768]
  1.5e18: [w384, w512, w640, w768, w1024]
  5e18: [w512, w640, w768, w1024, w1280]
  1.5e19: [w640, w768, w1024, w1280, w1536]
