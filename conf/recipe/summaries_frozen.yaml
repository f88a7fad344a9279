# @package _global_
# Ten frozen layers and the batch-level metric as the loss.
defaults:
  - summaries
  - override /loss: mcrmse
  - _self_
model:
  freeze_layers: 10
  reinit_layers: 0
train:
  epochs: 2
  batch_size: 8
  lr: 3.0e-5
  layer_decay: 1.0
  warmup: 0.2
