"""stepscope beside other loggers."""
