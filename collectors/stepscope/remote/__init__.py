"""A store that is elsewhere: uploading a run to it, and reading it through a local copy."""
