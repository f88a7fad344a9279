_target_: finetune.model.pooling.PerTargetPooling
hidden: 64
