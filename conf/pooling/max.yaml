_target_: finetune.model.pooling.MaxPooling
