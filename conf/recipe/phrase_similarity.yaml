# @package _global_
# How alike two phrases are, in the columns of U.S. Patent Phrase to Phrase Matching. The test set has new anchors.
defaults:
  - override /loss: pearson
metric: pearson
data:
  id: id
  text: [anchor, target, context]
  targets: [score]
cv:
  group: anchor
train:
  batch_size: 32
  max_length: 128
