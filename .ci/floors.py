"""Prints the oldest version that pyproject.toml allows of each dependency, as pip constraints."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
required = settings["tool"]["hatch"]["metadata"]["hooks"]["custom"]
compiled = [entry["requirement"] for entry in required["compiled"]]
for group in required["always"], compiled, *settings["project"]["optional-dependencies"].values():
    for requirement in map(Requirement, group):
        for bound in requirement.specifier:
            if bound.operator == ">=":
                print(f"{requirement.name}=={bound.version}")
