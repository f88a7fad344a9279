_target_: finetune.model.pooling.MeanPooling
layers: [-4, -3, -2, -1]
