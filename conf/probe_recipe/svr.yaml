# @package _global_
# Essay scoring: RBF SVR on the normalised mean of each backbone's top layer. List several in model.backbone.
embed:
  layers: [-1]
head:
  kind: svr
  scaling: unit
