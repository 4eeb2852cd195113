"""`writer`."""

PRESETS: dict = {}
