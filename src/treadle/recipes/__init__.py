"""A folder for each recipe, and the registry that names them."""
