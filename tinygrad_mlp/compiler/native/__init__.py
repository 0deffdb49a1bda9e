"""Machine code, generated from Python through LLVM. Nothing here knows of graphs or tensors."""
