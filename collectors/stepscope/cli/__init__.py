"""The `stepscope` command. What needs the reader is in `stepscope_app.commands`."""
