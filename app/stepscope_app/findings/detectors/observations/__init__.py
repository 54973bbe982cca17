"""Faults in what an env returns."""
