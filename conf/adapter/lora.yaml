# @package _global_
adapter:
  kind: lora
train:
  lr: 3.0e-4
