data:
  train: train.parquet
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
  weight: weight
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
  backbone: backbone
  dropout: 0.0
  attention_dropout: null
  reinit_layers: 0
  freeze_layers: 0
  freeze_embeddings: false
  gradient_checkpointing: false
  init_from: null
pooling:
  _target_: finetune.model.pooling.MeanPooling
  layers:
  - -1
  mix: concat
  part: null
loss:
  _target_: finetune.model.losses.MSE
  weights: null
  arcface:
    share: 0.0
    column: null
    classes: 38
    scale: 13.0
    margin: 0.1
    smoothing: 0.05
adapter:
  kind: none
  rank: 16
  alpha: 32.0
  dropout: 0.0
  modules: null
train:
  epochs: 3
  batch_size: 4
  lr: 0.01
  head_lr: 0.05
  layer_decay: 0.9
  weight_decay: 0.01
  schedule: linear
  power: 3.0
  warmup: 0.1
  clip_norm: 1.0
  max_length: 512
  token_budget: null
  precision: auto
  evals_per_epoch: 0
  keep: last
  patience: null
  ema: 0.8
  awp:
    rate: 0.0
    bound: 0.001
    from_epoch: 2
  parallel: steps
  card_gb: null
infer:
  max_length: null
pseudo:
  pool: null
  teachers: []
  stage: mixed
  weight: 0.5
  epochs: 1
task: regression
metric: mcrmse
seed: 0
checkpoint:
  every_minutes: 15.0
  every_steps: null
tracking:
  kind: none
  project: finetune
  entity: null
  mode: null
sweep:
  keep_best: null
fast: auto
dry_run: false
trust_code: false
out: averaged
