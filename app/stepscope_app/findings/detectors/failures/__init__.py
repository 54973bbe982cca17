"""Crashes, kills, exceptions and error lines."""
