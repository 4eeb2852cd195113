"""Saving and finding checkpoints."""
