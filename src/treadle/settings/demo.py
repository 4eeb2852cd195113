"""`demo`: `quick` on the documentation that ships with Python."""

from treadle.settings.quick import QuickModelSettings, QuickSettings

PRESETS = {"demo": QuickSettings(recipe="demo", model=QuickModelSettings(depth=3), sample_tokens=120)}
