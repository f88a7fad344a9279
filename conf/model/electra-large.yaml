# @package _global_
model:
  backbone: google/electra-large-discriminator
train:
  lr: 1.0e-5
  layer_decay: 0.9
  head_lr: 1.0e-4
