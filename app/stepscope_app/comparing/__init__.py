"""What differs between two runs. No Panel here."""
