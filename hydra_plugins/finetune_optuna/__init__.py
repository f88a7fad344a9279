"""`hydra/sweeper=optuna` for finetune. Hydra looks for plug-ins only in `hydra_plugins`."""
