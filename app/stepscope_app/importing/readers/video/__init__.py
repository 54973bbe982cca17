"""The reader of videos and of folders of images."""
