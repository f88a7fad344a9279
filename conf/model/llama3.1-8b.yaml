# @package _global_
defaults:
  - override /pooling: last
  - override /adapter: lora
model:
  backbone: meta-llama/Llama-3.1-8B
train:
  lr: 1.0e-5
  head_lr: 1.0e-4
with_adapter:
  train:
    lr: 2.0e-4
