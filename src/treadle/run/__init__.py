"""What a run leaves behind and shows: its folder, checkpoints, metrics and progress bar."""
