"""Running a decoder on many sequences at once, with a KV cache: to draw tokens, or to score given ones."""
