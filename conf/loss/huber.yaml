_target_: finetune.model.losses.Huber
delta: 1.0
