"""A folder for each recipe. `shared/` has what they are built from, and `custom/` runs the user's own code.

`registry.py` lists the recipes, `load_settings.py` turns a name or a file into settings, and `building.py` turns
settings into a job.
"""
