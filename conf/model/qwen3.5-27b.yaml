# @package _global_
defaults:
  - override /pooling: last
  - override /adapter: qlora
model:
  backbone: Qwen/Qwen3.5-27B
train:
  lr: 5.0e-6
  head_lr: 1.0e-4
with_adapter:
  train:
    lr: 1.0e-4
