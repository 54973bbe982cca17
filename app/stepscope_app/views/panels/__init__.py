"""The views beside the timeline, one a file."""
