"""The commands that read runs. Each has `main(options)`, which returns the exit status."""
