"""Object code on disk, so that a later process need not compile it again.

An entry is a file that is named by the hash of its key, and holds a checksum and the code. It is
written under another name and then renamed, so processes need no lock. Whatever goes wrong with
the disk counts as a miss.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress

import platformdirs

MAX_BYTES = 64 * 2**20
# A name's first digits pick its folder. Each has a share of the limit, so a write lists few files.
_SHARD_DIGITS = 1
_BLOCK = 4096  # what the smallest file takes on disk
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> str:
    """Where the entries are. It is empty if the user has turned the cache off."""
    chosen = os.environ.get("TINYGRAD_MLP_CACHE")
    if chosen is not None:
        return chosen and os.path.join(os.path.abspath(os.path.expanduser(chosen)), "object-code")
    try:
        home = platformdirs.user_cache_dir("tinygrad_mlp", appauthor=False)
    except (OSError, RuntimeError):  # a user with no home
        return ""
    return os.path.join(home, "object-code") if os.path.isabs(home) else ""


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What ``make()`` gives. ``key`` must spell out everything on which that depends."""
    if not (root := folder()):
        return make()
    name = hashlib.sha256(key.encode()).hexdigest()
    path = os.path.join(root, name[:_SHARD_DIGITS], name)
    with suppress(OSError):
        if (code := _read(path)) is not None:
            return code
    code = make()
    with suppress(OSError):
        _write(root, path, code)
    return code


def _checksum(path: str, code: bytes) -> bytes:
    """It covers the name too, so an entry is of no use under another's."""
    return hashlib.sha256(os.path.basename(path).encode() + code).digest()


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can have written there. Windows keeps a user's cache private."""
    return os.name == "nt" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _read(path: str) -> bytes | None:
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        if not _is_private(os.fstat(file.fileno())):  # we are about to run what it holds
            return None
        checksum, code = file.read(_CHECKSUM_BYTES), file.read(MAX_BYTES)
    if checksum != _checksum(path, code):
        return None
    with suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return code


def _write(root: str, path: str, code: bytes) -> None:
    shard = os.path.dirname(path)
    room = MAX_BYTES // 16**_SHARD_DIGITS - _on_disk(len(code) + _CHECKSUM_BYTES)
    if room < 0:
        return
    for directory in root, shard:
        os.makedirs(directory, 0o700, exist_ok=True)
        if not _is_private(os.stat(directory)):
            return
    _trim(shard, room)
    descriptor, draft = tempfile.mkstemp(dir=shard)  # which only its owner can read
    try:
        with open(descriptor, "wb") as file:
            file.write(_checksum(path, code) + code)
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.remove(draft)
        raise


def _on_disk(size: int) -> int:
    return (size // _BLOCK + 1) * _BLOCK


def _trim(shard: str, room: int) -> None:
    """Keep the most recently used files that fit. Killed processes' drafts go that way too."""
    files = []
    for entry in list(os.scandir(shard)):
        with suppress(OSError):  # another process may be doing the same
            status = entry.stat(follow_symlinks=False)
            files.append((status.st_mtime_ns, status.st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        room -= _on_disk(size)
        if room < 0:
            with suppress(OSError):
                os.remove(path)
