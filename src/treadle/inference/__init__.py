"""Opening a model for use: to generate, chat, score or evaluate."""
