"""The commands that read runs. Each has `main(options)`, which gives the exit status."""
