"""Tokenizers, and the store of token ids."""
