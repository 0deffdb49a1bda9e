"""For programs that import this path in case they run on several machines. Nothing is in it."""
