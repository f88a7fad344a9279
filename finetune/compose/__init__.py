"""From what a user typed to typed settings. This is where Hydra is used."""
