defaults:
  - sampler: tpe
  - _self_

_target_: hydra_plugins.finetune_optuna.sweeper.OptunaSweeper
n_trials: 20
n_jobs: 1
prune: true
params: null
