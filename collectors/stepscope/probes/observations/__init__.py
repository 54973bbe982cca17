"""Hashing, sketching and keeping what an env returns."""
