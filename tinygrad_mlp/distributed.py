"""For programs that ask whether they are one of several processes. They never are."""

from tinygrad_mlp.support.absent import absent_from


def is_available() -> bool:
    """Always False."""
    return False


is_initialized = is_torchelastic_launched = is_available
__getattr__ = absent_from("distributed")
