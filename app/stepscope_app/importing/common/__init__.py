"""What the readers share: a file, the entries in it, its clock, and the writer of a run."""
