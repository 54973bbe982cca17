"""A run as tables and summaries. No Panel here."""
