"""For programs that import ``torch.onnx`` in case they are asked to export. There is no export."""


def is_in_onnx_export() -> bool:
    """Always False."""
    return False
