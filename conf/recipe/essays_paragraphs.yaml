# @package _global_
# Attention inside each paragraph, then the mean over paragraphs.
defaults:
  - essays
  - override /pooling: two_stage
  - _self_
pooling:
  unit: paragraph
