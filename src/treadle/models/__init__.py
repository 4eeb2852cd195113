"""Architectures, a folder each, and what they share. `registry` lists them, and opens a model folder.

A model file runs unchanged on one CPU: sharding, recomputation and compiling are applied from outside.
"""
