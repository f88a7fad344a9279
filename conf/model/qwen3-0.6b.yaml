# @package _global_
defaults:
  - override /pooling: last
model:
  backbone: Qwen/Qwen3-0.6B-Base
train:
  lr: 2.0e-5
  head_lr: 1.0e-4
