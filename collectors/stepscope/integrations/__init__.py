"""One thin file a framework. None is imported until it is used."""
