# @package _global_
defaults:
  - override /pooling: last
model:
  backbone: google/gemma-3-1b-pt
train:
  lr: 2.0e-5
  head_lr: 1.0e-4
