"""`preference`: DPO and its kin, KTO, and reward models."""
