_target_: finetune.model.pooling.ClsPooling
