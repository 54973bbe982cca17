"""What all views build on: the selection, the theme, escaping and the style of plots."""
