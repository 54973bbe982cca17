"""Faults of memory, handles, CPUs and GPUs."""
