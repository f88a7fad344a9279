# @package _global_
# Attention over the fixed instruction's tokens only.
defaults:
  - summaries
  - override /pooling: attention
  - _self_
pooling:
  part: instruction
