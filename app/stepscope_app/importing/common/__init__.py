"""What the readers share: a file, the facts in it, its clock, and the writer of a run."""
