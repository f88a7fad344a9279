# @package _global_
# The CLS token, with ArcFace over 38 clusters of scores as 30% of the loss.
defaults:
  - summaries
  - override /pooling: cls
  - override /loss: arcface
  - _self_
pooling:
  part: null
