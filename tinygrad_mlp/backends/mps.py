"""For programs that look for Apple's GPU."""


def is_available() -> bool:
    """False: there is only the CPU."""
    return False


is_built = is_available
