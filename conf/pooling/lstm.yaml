_target_: finetune.model.pooling.TwoStagePooling
unit: sentence
inner: mean
outer: lstm
hidden: 64
