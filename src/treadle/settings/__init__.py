"""Frozen dataclasses for every setting. Nothing here imports torch, so help and refusals are instant."""
