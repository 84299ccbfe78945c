# ncp train examples/next-code.yaml data.paths=SHARDS
extends: ncp-laptop
model:
  parts:
    next_code:
      file: next_code_loss.py
      class_name: NextCodeLoss
loss:
  added: {next_code: 0.1}
