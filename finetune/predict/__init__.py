"""Applies any kind of run to new rows, from stored arrays."""
