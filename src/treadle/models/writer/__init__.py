"""A frozen reader with a trained writer."""
