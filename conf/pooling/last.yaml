_target_: finetune.model.pooling.LastPooling
