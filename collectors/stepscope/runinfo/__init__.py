"""What a run's files mean: its hosts, processes, streams, and how each of them ended."""
