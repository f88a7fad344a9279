_target_: finetune.model.losses.Pearson
mse: 0.1
