"""`classifier`: fine-tuning an encoder on labels."""
