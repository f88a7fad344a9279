data:
  train: train.csv
  test: test.csv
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
  full_fits: 0
  predict_with: auto
model:
  backbone:
  - backbone
embed:
  layers: all
  pooling:
  - mean
  spans: {}
  max_length: 512
  precision: auto
  cache: null
head:
  kind: ridge
  scaling: standard
  feature_share: 0.1
  penalty: null
  gamma: null
  exact_rows: 8000
  landmarks: 2000
  svr:
    c: 1.0
    epsilon: 0.1
  mlp:
    hidden:
    - 64
    dropout: 0.5
    weight_decay: 0.15
    lr: 0.001
    epochs: 20
    batch_size: 64
task: regression
metric: mcrmse
seed: 0
fast: auto
out: probe
