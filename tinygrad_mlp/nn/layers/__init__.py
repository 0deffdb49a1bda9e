"""The layers and losses as modules. Each keeps settings and tensors for its ``F.`` form."""
