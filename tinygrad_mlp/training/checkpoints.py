"""Saving and loading, as safetensors files. docs/checkpoints.md describes the format."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from tinygrad_mlp.core.dtypes import bfloat16, reinterpreted, to_array
from tinygrad_mlp.core.errors import check_device
from tinygrad_mlp.core.tensor import Tensor, constant
from tinygrad_mlp.functions.devices import Device
from tinygrad_mlp.support import locks, tree

FORMAT_VERSION = 1
_VERSION, _STRUCTURE = "tinygrad_mlp.version", "tinygrad_mlp.structure"
_DTYPES = {"F64", "F32", "F16", "I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8", "BOOL"}

#: Other data that programs keep beside their weights, by its tag in the file: its type, how to turn
#: it into dicts, lists and strings, and how to turn those back.
_TAGGED: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "arguments": (argparse.Namespace, vars, lambda fields: argparse.Namespace(**fields)),
    "namespace": (SimpleNamespace, vars, lambda fields: SimpleNamespace(**fields)),
    "set": (set, list, set),
    "deque": (deque, lambda queue: (list(queue), queue.maxlen), lambda parts: deque(*parts)),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "path": (PurePath, PurePath.as_posix, Path),
    "device": (Device, str, Device),
    "dtype": (np.dtype, str, np.dtype),
}

FilePath = str | os.PathLike[str]


class CheckpointError(ValueError):
    """A file cannot be loaded, or does not belong to the run that is to be resumed."""


def save(
    obj: Any,
    f: FilePath | IO[bytes],
    *,
    pickle_protocol: int | None = None,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Write ``obj`` to a binary file object, or to a path, which is replaced whole or not at all.

    ``obj`` is a state dict, or any nesting of dicts, lists and tuples that holds tensors, arrays,
    numbers, strings, None and other plain data, such as parsed arguments. PyTorch reads a state
    dict with ``safetensors.torch.load_file``. PyTorch's two choices of format have no effect.
    """
    arrays: dict[str, np.ndarray] = {}
    structure = json.dumps(_encode(obj, (), arrays))
    metadata = {_VERSION: str(FORMAT_VERSION), _STRUCTURE: structure}
    if isinstance(f, str | os.PathLike):
        _replace(destination(f), arrays, metadata)
        return
    with _spool(f, "write") as path:
        _replace(path, arrays, metadata)
        with open(path, "rb") as file:
            shutil.copyfileobj(file, f)


def load(
    f: FilePath | IO[bytes],
    map_location: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
) -> Any:
    """What ``save`` wrote to ``f``; or, from another safetensors file, a dict of its tensors.

    bfloat16 becomes float32. A damaged or foreign file raises ``CheckpointError``. Loading never
    runs code, whatever ``weights_only`` says, and always reads the tensors into the CPU's memory.
    """
    if not (callable(map_location) or isinstance(map_location, Mapping)):
        check_device(map_location)
    if isinstance(f, str | os.PathLike):
        return _load(f, str(f))
    with _spool(f, "read") as path:
        with open(path, "wb") as file:
            shutil.copyfileobj(f, file)
        return _load(path, str(getattr(f, "name", "The file")))


@contextlib.contextmanager
def _spool(f: Any, method: str) -> Iterator[Path]:
    """A temporary file that stands in for a file object, as safetensors streams only to paths."""
    if not hasattr(f, method) or isinstance(f, io.TextIOBase):
        raise TypeError(f"Need a path, or a binary file object to {method}, not {f!r:.60}.")
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "checkpoint")


def _safetensors() -> Any:
    """The library, which is left out of the install where it has no wheel."""
    try:
        locks.load("safetensors.numpy")
    except ImportError as error:
        raise ImportError(
            f"Checkpoints need safetensors, which failed to load: {error}. Run: pip install "
            "safetensors (on a free-threaded Python, that compiles it with Rust)."
        ) from error
    return locks.load("safetensors")


def _load(path: FilePath, label: str) -> Any:
    safetensors = _safetensors()
    with open(path, "rb") as file:  # the usual errors for a missing file or a folder
        try:
            # A memory map would keep the file's pages in memory beside the arrays.
            with safetensors.safe_open(path, framework="np", backend="pread") as source:
                metadata = source.metadata() or {}
                _check_version(label, metadata.get(_VERSION, str(FORMAT_VERSION)))
                arrays = dict(_arrays(source, file, label))
        except safetensors.SafetensorError as error:
            file.seek(0)
            raise CheckpointError(f"{label} {_diagnosis(file.read(9))} ({error}).") from None
    if _VERSION not in metadata:
        return {name: constant(array) for name, array in arrays.items()}
    try:
        return _decode(json.loads(metadata[_STRUCTURE]), arrays)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        message = f"{label} is damaged: its metadata does not fit its tensors."
        raise CheckpointError(message) from error


def destination(f: FilePath) -> Path:
    """The file that saving to ``f`` would replace. Raises if there can be no such file."""
    _safetensors()  # so that a long run does not find it missing at its end
    path = Path(f).resolve()  # a link stays a link
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {f}: the folder {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot save to {f}: it is a folder or a device. Give a file's name.")
    return path


def _replace(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    safetensors = _safetensors()
    # safetensors makes a draft of its own, so a folder keeps all that a crash may leave together.
    with tempfile.TemporaryDirectory(".tmp", f".{path.name[:40]}.", path.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot save to {path}: {error}") from None
        with open(draft, "r+b") as file:
            os.fsync(file.fileno())  # or a power cut could leave the new name on no data
        draft.chmod(mode)
        os.replace(draft, path)


def _encode(item: Any, path: tuple[Any, ...], arrays: dict[str, np.ndarray]) -> Any:
    """``item`` as JSON. Its arrays go into ``arrays``, named after the keys that lead to them."""
    if isinstance(item, np.generic):
        item = item.item()
    for tag, (kind, simplify, _) in _TAGGED.items():
        if isinstance(item, kind):
            return {tag: _encode(simplify(item), path, arrays)}
    if item is None or isinstance(item, int | float | str):
        return item
    item = dict(item) if isinstance(item, Mapping) else item
    if isinstance(item, tree.CONTAINERS):
        pairs = [(key, _encode(value, (*path, key), arrays)) for key, value in tree.items(item)]
        if isinstance(item, dict):
            return {"dict": [[_encode(key, path, arrays), value] for key, value in pairs]}
        return {"list" if isinstance(item, list) else "tuple": [value for _, value in pairs]}
    name = ".".join(map(str, path))
    if not isinstance(item, Tensor | np.ndarray):
        advice = "Save its .state_dict()." if hasattr(item, "state_dict") else ""
        raise TypeError(
            f"Cannot save the {type(item).__name__}{f' at {name!r}' if path else ''}: a checkpoint "
            f"holds tensors, arrays and plain data, never code. {advice}".strip()
        )
    while name in arrays or name == "__metadata__":
        name += "'"
    values = item._peek("Saving") if isinstance(item, Tensor) else to_array(item)
    # safetensors takes every array to be in C order, without looking.
    arrays[name] = np.asarray(values, order="C")
    return {"tensor" if isinstance(item, Tensor) else "array": name}


def _decode(item: Any, arrays: dict[str, np.ndarray]) -> Any:
    match item:
        case {"dict": list(pairs)}:
            return {_decode(key, arrays): _decode(value, arrays) for key, value in pairs}
        case {"list": list(items)}:
            return [_decode(value, arrays) for value in items]
        case {"tuple": list(items)}:
            return tuple(_decode(value, arrays) for value in items)
        case {"tensor": name}:
            return constant(arrays.pop(name))
        case {"array": name}:
            return arrays.pop(name)
        case dict() if len(item) == 1:
            [(tag, simplified)] = item.items()
            return _TAGGED[tag][2](_decode(simplified, arrays))
        case None | int() | float() | str():
            return item
    raise ValueError(f"unknown entry {item!r}")


def _check_version(label: str, version: str) -> None:
    if version != str(FORMAT_VERSION):
        raise CheckpointError(
            f"{label} has checkpoint format version {version}, but this tinygrad_mlp reads only "
            f"version {FORMAT_VERSION}. Upgrade to a newer tinygrad_mlp to load it."
        )


def _arrays(source: Any, file: IO[bytes], label: str) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays of a file that safetensors has opened as ``source``, and found to be sound."""
    start = 8 + int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(start - 8))
    for name in source.offset_keys():
        entry = header[name]
        if entry["dtype"] in _DTYPES:
            yield name, source.get_tensor(name)
        elif entry["dtype"] == "BF16":
            first, last = entry["data_offsets"]
            file.seek(start + first)
            bits = np.frombuffer(file.read(last - first), np.uint8)
            yield name, reinterpreted(bits, bfloat16).reshape(entry["shape"])
        else:
            raise CheckpointError(
                f"{label} holds {name!r} as {entry['dtype']}, which a tensor cannot hold. Convert "
                "it with .float() before saving it."
            )


def _diagnosis(start: bytes) -> str:
    """What is wrong with a file that safetensors refuses, going by its first bytes."""
    if len(start) < 9 or start.endswith(b"\0{"):
        return "is truncated or damaged; was it copied only in part?"
    if start.startswith((b"PK", b"\x80")):
        return (
            "is not a safetensors file but a zip archive or a pickle, such as torch.save writes. "
            "Write it with safetensors.torch.save_file instead"
        )
    return "is not a safetensors file"
