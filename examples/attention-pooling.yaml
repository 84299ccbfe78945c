# ncp train examples/attention-pooling.yaml data.paths=SHARDS
extends: ncp-laptop
model:
  parts:
    pooling:
      file: attention_pooling.py
      class_name: AttentionPooling
      options: {heads: 4}
