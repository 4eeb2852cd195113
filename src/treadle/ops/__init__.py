"""Operators, each a fast path and its slow twin. This is the only package that branches on the device."""
