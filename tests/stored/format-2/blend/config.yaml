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
  classes: null
  categories: {}
  context: null
  swap: []
  swap_targets: []
  weight: null
  encoding: utf-8
  columns: null
  quoting: auto
  join: null
  join_on: null
  template: {}
  cut_order: []
  cut: start
  replace: []
  normalize: true
  rules: 2
cv:
  folds: 2
  group: null
  stratify: null
  seed: 0
  column: null
  from_run: null
  only: null
  full_fits: 1
  predict_with: full
metric: mcrmse
runs:
- train
- adapter
- probe
method: mean
negative: false
per_target: false
out: blend
