# @package _global_
defaults:
  - override /pooling: last
  - override /adapter: qlora
model:
  backbone: google/gemma-4-31B
train:
  lr: 5.0e-6
  head_lr: 1.0e-4
with_adapter:
  train:
    lr: 1.0e-4
