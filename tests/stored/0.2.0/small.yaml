extends: tiny
model: {width: 8, heads: 2, ffn_width: 8, encoder_layers: 2, decoder_layers: 1, segments: 2, codes: 4, window: 6}
data: {paths: shards/parts, seq_len: 16, held_out: {windows: 6}}
train: {steps: 4, batch_size: 4}
optim: {warmup_steps: 1}
checkpoint: {every: null, keep: 1}
log: {validate_every: 2, attention_every: null}
