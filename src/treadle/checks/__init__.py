"""The twins that `treadle check` compares."""
