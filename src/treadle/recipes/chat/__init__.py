"""`chat`: supervised fine-tuning."""
