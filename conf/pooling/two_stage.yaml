_target_: finetune.model.pooling.TwoStagePooling
unit: sentence # word, sentence or paragraph
inner: attention # mean or attention
outer: mean # mean, attention or lstm
hidden: 64
