"""The processes that watch a run from outside, and so work while it hangs or after it died."""
