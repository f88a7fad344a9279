# @package _global_
adapter:
  kind: fp8
train:
  lr: 3.0e-4
