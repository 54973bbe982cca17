"""What detectors share: the finding itself, where it occurs, its phrases, and trends."""
