"""Architectures and the folders that store them. Nothing here knows of ranks, devices or steps."""
