extends: tiny
data: {paths: shards/parts, seq_len: 16, held_out: {windows: 6}}
train: {steps: 4, batch_size: 4}
optim: {warmup_steps: 1}
checkpoint: {every: null, keep: 1}
log: {validate_every: 2, attention_every: null}
