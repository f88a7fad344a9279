kind: cmaes
seed: 0
n_startup_trials: 1
