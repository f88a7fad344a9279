_target_: finetune.model.losses.MSE
