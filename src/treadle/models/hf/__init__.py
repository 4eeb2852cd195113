"""Models that transformers implements, behind treadle's interface."""
