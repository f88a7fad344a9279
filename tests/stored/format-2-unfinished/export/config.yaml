data:
  train: null
  test: null
  id: id
  text:
  - text
  targets:
  - score
  - size
  features: []
  weight: null
  encoding: utf-8
  columns: null
  join: null
  join_on: null
  template: {}
  cut_order: []
  replace: []
  normalize: true
cv:
  folds: 2
  group: null
  seed: 0
  column: null
  from_run: null
  only: null
  full_fits: 1
  predict_with: full
  rules: 2
metric: mcrmse
runs:
- train
- adapter
- probe
method: mean
negative: false
per_target: false
out: blend
