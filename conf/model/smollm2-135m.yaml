# @package _global_
defaults:
  - override /pooling: last
model:
  backbone: HuggingFaceTB/SmolLM2-135M-Instruct
train:
  lr: 2.0e-5
  head_lr: 1.0e-4
