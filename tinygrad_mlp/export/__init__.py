"""A function and its gradient, written out as NumPy source."""
