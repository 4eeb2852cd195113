"""`writer`: adapters that teach a frozen model to write."""
