# @package _global_
# Which of two comments is more toxic, in the columns of Jigsaw Rate Severity of Toxic Comments.
defaults:
  - override /loss: margin
task: comparisons
data:
  text: [more_toxic, less_toxic]
  cut: both
loss:
  margin: 0.5
train:
  epochs: 1
  batch_size: 16
  max_length: 256
