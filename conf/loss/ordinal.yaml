_target_: finetune.model.losses.Ordinal
sharpness: 2.5
