"""What went wrong in a run, and what came with it. No Panel here."""
