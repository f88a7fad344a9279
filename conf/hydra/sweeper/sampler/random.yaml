kind: random
seed: 0
