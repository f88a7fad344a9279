_target_: finetune.model.losses.SmoothL1
beta: 1.0
arcface:
  share: 0.3
