"""The user's own code: recipe files, and jobs that a Python program has changed."""
