# @package _global_
# A 512-position backbone in windows, with a fresh top layer and layer-wise rates.
defaults:
  - essays
  - override /model: roberta-large
  - override /pooling: attention
  - _self_
model:
  reinit_layers: 1
train:
  lr: 1.0e-5
  layer_decay: 0.9
  head_lr: 1.0e-4
