"""The ways to tell a secret: by its name, its shape or its value. `redaction` applies them all."""

HIDDEN = "<hidden>"

Span = tuple[int, int]  # where a secret starts and ends in a text
