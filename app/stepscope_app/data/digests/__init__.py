"""The sums of a segment, which detectors and plots read in place of its rows."""
