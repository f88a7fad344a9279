_target_: finetune.model.losses.BradleyTerry
