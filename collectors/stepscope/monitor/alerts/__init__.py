"""Alerts and `--stop-on`: a side process follows the run, and acts on its faults."""
