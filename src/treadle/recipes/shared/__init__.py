"""What the recipes are built from: splitting and mixing data, learning rates, and putting a job together."""
