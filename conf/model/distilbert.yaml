# @package _global_
model:
  backbone: distilbert/distilbert-base-uncased
train:
  lr: 5.0e-5
