"""Next-token pretraining: `demo`, `quick`, `dense` and `moe`."""
