"""What a run leaves behind and shows: its folder, metrics, progress bar and pages."""
