"""Many trials of one command: a grid or a search, its records and its ranking. Nothing here knows Hydra."""
