"""Heads fitted on frozen embeddings."""
