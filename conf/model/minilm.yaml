# @package _global_
model:
  backbone: sentence-transformers/all-MiniLM-L6-v2
train:
  lr: 5.0e-5
