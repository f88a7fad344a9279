# A file can override only the groups above it here. `null` leaves a section at its defaults, which are those of
# pooling=mean, loss=mse, adapter=none and tracking=none, and so lets a model preset change them.
defaults:
  - finetune_base
  - pooling: null
  - loss: null
  - adapter: null
  - tracking: null
  - model: deberta-v3-base
  - recipe: null
