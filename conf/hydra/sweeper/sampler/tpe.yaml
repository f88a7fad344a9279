kind: tpe
seed: 0
n_startup_trials: 5
multivariate: false
