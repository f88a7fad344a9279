# @package _global_
adapter:
  kind: none
