"""`supervise`: an env that repairs itself."""
