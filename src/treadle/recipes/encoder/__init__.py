"""`encoder`: masked-token pretraining."""
