_target_: finetune.model.losses.Margin
margin: 1.0
