"""`classifier`."""

PRESETS: dict = {}
