"""Budgets, plans, fits and gates."""
