_target_: finetune.model.pooling.MeanPooling
