"""What runs inside the training process. None of it may raise into the training code."""
