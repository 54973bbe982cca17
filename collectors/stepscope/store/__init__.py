"""The on-disk format, described in docs/format.md. No code outside this package knows it."""
