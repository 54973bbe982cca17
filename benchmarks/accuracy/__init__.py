"""How often the detectors are right. Run it as `python -m benchmarks.accuracy`."""
