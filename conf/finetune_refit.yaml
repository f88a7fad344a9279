# The groups describe a student. With no `model`, a refit keeps the settings of its run.
defaults:
  - finetune_base
  - pooling: null
  - loss: null
  - adapter: null
  - tracking: null
  - model: null
