"""Print the lowest version of each library that pyproject.toml allows, for `make floors`. That takes torch's itself."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [own for name, group in project["optional-dependencies"].items() if name != "dev" for own in group]
    for requirement in [*project["dependencies"], *extras]:
        if requirement.startswith(("torch>", "stagewise[")):
            continue
        if not (match := re.match(r"([\w.-]+)>=([\d.]+)", requirement)):
            raise SystemExit(f"{requirement} has no floor. Give it one in pyproject.toml.")
        print(f"{match[1]}=={match[2]}")
