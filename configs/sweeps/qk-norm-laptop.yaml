# Attention logits under both Q/K norms, at four times the tuned Muon learning rate. With more heads, one can take a larger
# share of a whole-width norm.
recipes: ncp-laptop
set: {model.heads: 8, optim.muon_lr: 0.16}
variants:
  per-head: {model.qk_norm: per_head}
  whole-width: {model.qk_norm: full}
seeds: [1]
