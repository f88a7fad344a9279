# What every command tells Hydra. The settings' own defaults are in finetune/config/.
defaults:
  - _self_
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none

# A run is the only folder that a command writes.
hydra:
  output_subdir: null
  sweep:
    subdir: .
  job:
    name: finetune
    chdir: false
