# @package _global_
adapter:
  kind: qlora
train:
  lr: 3.0e-4
