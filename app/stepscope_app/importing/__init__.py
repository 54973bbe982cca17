"""Makes runs from what other tools wrote. A format is a file in `readers/`, named in `formats`."""
