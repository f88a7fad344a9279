# @package _global_
model:
  backbone: microsoft/deberta-v3-xsmall
train:
  lr: 5.0e-5
