"""For programs that import ``torch.onnx`` in case they are asked to export. There is no export."""

from tinygrad_mlp.support.absent import absent_from


def is_in_onnx_export() -> bool:
    """Always False."""
    return False


__getattr__ = absent_from("onnx")
