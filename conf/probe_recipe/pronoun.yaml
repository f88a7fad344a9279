# @package _global_
# Pronoun resolution, with the columns of the GAP corpus: one MLP scores each candidate, then softmax(A, B, 0).
data:
  id: ID
  text: Text
  targets: [A-coref, B-coref]
model:
  backbone: google-bert/bert-base-uncased
embed:
  layers: [-4, -3, -2]
  spans:
    pronoun: {start: Pronoun-offset, text: Pronoun}
    A: {start: A-offset, text: A}
    B: {start: B-offset, text: B}
head:
  kind: span_mlp
cv:
  folds: 10
metric: log_loss
