# @package _global_
# Which of two answers a person prefers, or neither, in the columns of LMSYS Chatbot Arena Human Preference Predictions.
task: classes
data:
  id: id
  text: [prompt, response_a, response_b]
  targets: [winner_model_a, winner_model_b, winner_tie]
  swap: [response_a, response_b]
  swap_targets: [winner_model_a, winner_model_b]
  cut: both
cv:
  group: prompt
train:
  epochs: 1
  batch_size: 16
  max_length: 1536
