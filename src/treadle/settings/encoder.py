"""`encoder`."""

PRESETS: dict = {}
