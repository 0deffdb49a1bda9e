"""Hatch's metadata hook: leaves out the compiled dependencies that have no wheel for this Python.

A marker can name a system and a processor. It cannot name musl, an old glibc or a free-threaded
build, where pip would try to compile LLVM's bindings or Graphviz, and fail. But pip builds this
package with the Python that it installs for, so that Python's own wheel tags can decide.
"""

from fnmatch import fnmatchcase

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.tags import sys_tags


def installable(config, tags):
    """The requirements for a Python that accepts wheels with these tags."""
    tags = [str(tag) for tag in tags]
    return config["always"] + [
        compiled["requirement"]
        for compiled in config["compiled"]
        if any(fnmatchcase(tag, pattern) for pattern in compiled["tags"] for tag in tags)
    ]


class Dependencies(MetadataHookInterface):
    def update(self, metadata):
        metadata["dependencies"] = installable(self.config, sys_tags())
