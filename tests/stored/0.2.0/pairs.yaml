extends: adapt-small
adapt: {method: lora, rank: 2}
data:
  seq_len: 24
  pairs:
    colours: {paths: pairs.jsonl, prompt: "{q}:", response: " {a}"}
train: {init_from: llama, steps: 4, batch_size: 4}
optim: {warmup_steps: 1}
log: {every: 1}
