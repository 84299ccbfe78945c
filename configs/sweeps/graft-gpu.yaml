# Does a graft beat plain continuation, and is that the routes or the concepts? All arms read the same tokens.
# It needs train.init_from and data.paths.
recipes: graft
variants:
  continued: {graft.routes: none, graft.concept_layers: 0}
  routes: {graft.routes: within, graft.concept_layers: 0}
  graft: {}
seeds: [1, 2, 3]
