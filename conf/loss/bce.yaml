_target_: finetune.model.losses.BCE
