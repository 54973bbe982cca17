"""The ways to show a run: the served page, notebook views and the report."""
