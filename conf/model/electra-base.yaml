# @package _global_
model:
  backbone: google/electra-base-discriminator
train:
  lr: 5.0e-5
  layer_decay: 0.9
