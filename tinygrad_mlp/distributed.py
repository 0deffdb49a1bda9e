"""For programs that ask whether they are one of several processes. They never are."""


def is_available() -> bool:
    """Always False."""
    return False


is_initialized = is_available
