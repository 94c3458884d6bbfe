"""The environment variables that go to the hosts."""

import os
import re
from pathlib import Path

from stagewise.cli.launch.lines import numbered_lines
from stagewise.errors import ConfigError

_PREFIXES = ("NCCL", "PYTHON", "MV2", "UCX", "MLFLOW", "STAGEWISE")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LINE = re.compile(rf"""(?:export\s+)?({_NAME.pattern})\s*=(?:\s*"([^"]*)"|\s*'([^']*)'|(.*?))(?:\s+#.*)?""")


def inherited() -> dict[str, str]:
    """What DeepSpeed's launcher passes to the hosts that it reaches by ssh, and Stagewise's own settings."""
    found = {name: value for name, value in os.environ.items() if name.startswith(_PREFIXES)}
    for folder in (Path.home(), Path()):
        if (path := folder / ".deepspeed_env").exists():
            found |= read_variables(path)
    return found


def read_variables(path: Path) -> dict[str, str]:
    """Quotes round a whole value are dropped, as is a comment after it. Nothing is expanded."""
    found = {}
    for number, line in numbered_lines(path):
        if not (match := _LINE.fullmatch(line)):  # the line is not shown, as it may hold a password
            raise ConfigError(f"{path}, line {number} is not of the form NAME=value. Correct it, or put # before it.")
        found[match[1]] = match[2] or match[3] or (match[4] or "").strip()
    return found


def chosen(settings: list[str]) -> dict[str, str]:
    found = {}
    for name, given, value in (setting.partition("=") for setting in settings):
        if not _NAME.fullmatch(name):
            raise ConfigError(f"--env: {name!r} is not a variable's name. Write --env NAME or --env NAME=VALUE.")
        if not given and name not in os.environ:
            raise ConfigError(f"--env {name}: that variable is not set here. Export it, or write --env {name}=VALUE.")
        found[name] = value if given else os.environ[name]
    return found
