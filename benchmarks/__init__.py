"""The code behind `scripts/bench` and `scripts/gpu-check`. It is not part of the installed package."""
