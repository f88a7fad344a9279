# @package _global_
model:
  backbone: FacebookAI/roberta-base
train:
  lr: 5.0e-5
  layer_decay: 0.9
