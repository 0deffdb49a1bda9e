"""The switches of cuDNN, which is never used."""

enabled = allow_tf32 = True
benchmark = deterministic = False


def is_available() -> bool:
    """False: there is only the CPU."""
    return False


def version() -> None:
    """None, as in PyTorch without cuDNN."""
