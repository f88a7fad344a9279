# @package _global_
# Kernel regression on 0/1 labels, in closed form. The folds give the score, and a refit on all rows predicts.
model:
  backbone: FacebookAI/roberta-base
head:
  kind: kernel
cv:
  full_fits: 1
  predict_with: full
metric: accuracy
