"""What is visible of a run in a range of time, as the extremes of each column of pixels.

The lanes and the plots both draw these. Nothing here imports HoloViews, which is slow to load.
"""
