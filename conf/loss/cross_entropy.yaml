_target_: finetune.model.losses.CrossEntropy
smoothing: 0.0
