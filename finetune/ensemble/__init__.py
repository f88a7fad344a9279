"""Blends and stacks: runs made from other runs' out-of-fold predictions."""
