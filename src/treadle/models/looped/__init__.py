"""The looped decoder."""
