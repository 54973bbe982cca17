"""The probes that time and record calls, one file for each kind of env."""
