"""What the examples share: their command line, and saving a figure."""

import argparse
import sys
from pathlib import Path


def run(main, **options):
    """Call ``main`` with ``--quick``, ``--out`` and any further ``options`` for argparse."""
    parser = argparse.ArgumentParser(description=sys.modules[main.__module__].__doc__)
    parser.add_argument("--quick", action="store_true", help="a much shorter run")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for pictures")
    for name, settings in options.items():
        parser.add_argument(f"--{name}", **settings)
    main(**vars(parser.parse_args()))


def save(figure, path):
    """Write a matplotlib figure, and say where it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"The picture is in {path}")
