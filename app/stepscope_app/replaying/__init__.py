"""Plays a recorded episode again in a child process, and compares it with the recording."""
