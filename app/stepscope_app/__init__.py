"""Reads, diagnoses and shows recorded runs. Its public names are reached through `stepscope`."""
