"""From conversations to ids and targets."""
