_target_: finetune.model.losses.L1
