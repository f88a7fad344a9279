# @package _global_
model:
  backbone: google-bert/bert-base-uncased
train:
  lr: 5.0e-5
  layer_decay: 0.9
