_target_: finetune.model.losses.MCRMSE
