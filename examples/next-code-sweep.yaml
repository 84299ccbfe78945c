# ncp sweep examples/next-code-sweep.yaml data.paths=SHARDS
recipes: [ncp-laptop, next-code.yaml]
seeds: [1, 2, 3]
