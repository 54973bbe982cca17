"""What all views build on: the selection, the theme, escaping and the look of plots."""
