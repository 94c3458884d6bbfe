"""Print the lowest version of each library that pyproject.toml allows, for `make floors`. That takes torch's itself.

The trainers need newer releases of some libraries than Stagewise does, so `floors.py trainers` prints theirs apart.
"""

import re
import sys
import tomllib
from pathlib import Path

TRAINERS = {"trainer", "trl", "lightning", "datasets", "tensorboard"}

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    if sys.argv[1:] == ["trainers"]:
        requirements = [own for name in sorted(TRAINERS | {"hf", "lora"}) for own in extras[name]]
    else:
        names = sorted(extras.keys() - TRAINERS - {"dev"})
        requirements = [*project["dependencies"], *(own for name in names for own in extras[name])]
    for requirement in requirements:
        if requirement.startswith(("torch>", "stagewise[")):
            continue
        if not (match := re.match(r"([\w.-]+)>=([\d.]+)", requirement)):
            raise SystemExit(f"{requirement} has no floor. Give it one in pyproject.toml.")
        print(f"{match[1]}=={match[2]}")
