# @package _global_
# CommonLit, Evaluate Student Summaries, 4th place. Give the prompts' table as data.join.
defaults:
  - override /model: deberta-v3-large
  - override /loss: smooth_l1
data:
  id: student_id
  targets: [content, wording]
  join_on: prompt_id
  template:
    instruction: Score the content and the wording of this summary.
    summary: '{text}'
    prompt: '{prompt_title} {prompt_question}'
    source: '{prompt_text}'
  cut_order: [source, prompt]
  replace: [['([.,])(?=[^\s\d.,])', '\1 ']]
cv:
  folds: 4
  group: prompt_id
model:
  reinit_layers: 1
pooling:
  part: summary
train:
  epochs: 4
  batch_size: 32
  lr: 5.0e-5
  layer_decay: 0.9
  schedule: cosine
  max_length: 850
  evals_per_epoch: 6
  keep: best
infer:
  max_length: 1500
