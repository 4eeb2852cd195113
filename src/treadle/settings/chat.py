"""`chat`."""

PRESETS: dict = {}
