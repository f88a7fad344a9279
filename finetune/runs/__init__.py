"""The run folder: files only, no torch."""
