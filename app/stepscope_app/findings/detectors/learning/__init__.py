"""Detectors of how the agent learns."""
