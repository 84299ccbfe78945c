# ncp sweep examples/attention-pooling-sweep.yaml data.paths=SHARDS
recipes: ncp-laptop
variants:
  ncp: {}
  attention-pooling:
    model.parts.pooling: {file: attention_pooling.py, class_name: AttentionPooling}
seeds: [1, 2, 3]
