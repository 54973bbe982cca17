"""The monitor's sources of figures, one a file."""
