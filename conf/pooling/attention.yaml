_target_: finetune.model.pooling.AttentionPooling
hidden: 64
