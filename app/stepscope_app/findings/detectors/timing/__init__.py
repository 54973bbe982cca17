"""Faults of time: stalls, spikes, slow-downs and stragglers."""
