extends: adapt-small
data:
  seq_len: 24
  pairs:
    colours: {paths: pairs.jsonl, prompt: "{q}<|im_end|>:", response: " {a}"}
train: {init_from: runs/base, steps: 4, batch_size: 4}
optim: {warmup_steps: 1}
log: {every: 1}
