# Every rung at 190M parameters and 3.8B tokens, three times. The learning rates are not tuned: run rates-cluster first,
# and give its best to the rungs here, as ladder-laptop does.
recipes: ncp-190m
set:
  checkpoint: {milestone_every: null, milestone_before_decay: false} # nothing branches from these runs
rungs: all
seeds: [1, 2, 3]
