"""The dashboard: one Viewer a file, over one shared Selection."""
