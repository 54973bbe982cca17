"""The reader of console logs."""
