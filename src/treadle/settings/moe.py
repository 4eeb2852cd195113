"""`moe`."""

PRESETS: dict = {}
