"""Finding the wrong line of a hand-written backward pass."""
