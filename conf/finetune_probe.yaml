# A probe takes only the backbone from a model preset. The other groups are here so that a preset may name them.
defaults:
  - finetune_base
  - pooling: null
  - loss: null
  - adapter: null
  - model: null
  - probe_recipe: null
