"""Turning a step's gradients into new weights."""
