# Does NCP help on my data? Every rung, three times: 33 runs, in about half an hour on one CPU core.
# The learning rates are the best of rates-laptop on the text of docs/results.md; plain and NCP share the recipe's.
recipes: ncp-laptop
rungs: all
set_for:
  olmo3-adamw: {optim.lr: 0.16}
seeds: [1, 2, 3]
