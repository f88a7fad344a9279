# @package _global_
# Feedback Prize, English Language Learning, 3rd place: the best single model.
defaults:
  - override /model: deberta-v3-large
  - override /loss: l1
data:
  id: text_id
  text: full_text
  targets: [cohesion, syntax, vocabulary, phraseology, grammar, conventions]
  # DeBERTa-v3's tokenizer drops newlines, so paragraphs get a mark.
  replace: [['\s*\n\s*\n\s*', ' | ']]
loss:
  weights: {cohesion: 0.21, syntax: 0.16, vocabulary: 0.10, phraseology: 0.16, grammar: 0.21, conventions: 0.16}
train:
  epochs: 4
  batch_size: 1
  lr: 4.0e-6
  layer_decay: 1.0
  warmup: 0.0
  schedule: polynomial
  power: 3
  clip_norm: 10
  max_length: 2048
infer:
  max_length: 640
