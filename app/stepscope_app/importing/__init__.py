"""Makes runs from what other tools wrote. A format is one file here, and one line in `formats`."""
