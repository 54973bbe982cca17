"""The demo: a small real training run with two injected faults."""
