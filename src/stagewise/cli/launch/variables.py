"""Collect the environment variables that the launcher passes to the hosts."""

import os
import re
from pathlib import Path

from stagewise.cli.launch.lines import numbered_lines
from stagewise.errors import ConfigError

_PREFIXES = ("NCCL", "PYTHON", "MV2", "UCX", "MLFLOW", "STAGEWISE")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LINE = re.compile(rf"""(?:export\s+)?({_NAME.pattern})\s*=(?:\s*"([^"]*)"|\s*'([^']*)'|(.*?))(?:\s+#.*)?""")


def inherited() -> dict[str, str]:
    """Return the variables that DeepSpeed's launcher passes to hosts over ssh, and Stagewise's own settings.

    They come from this process's environment, and from .deepspeed_env in the home folder and in the working folder.
    """
    variables = {name: value for name, value in os.environ.items() if name.startswith(_PREFIXES)}
    for folder in (Path.home(), Path()):
        path = folder / ".deepspeed_env"
        if path.exists():
            variables |= read_variables(path)
    return variables


def read_variables(path: Path) -> dict[str, str]:
    """Read lines of NAME=value. Quotes round a whole value are dropped, as is a comment. Nothing is expanded."""
    variables = {}
    for number, line in numbered_lines(path):
        match = _LINE.fullmatch(line)
        if not match:  # The message does not show the line, which may hold a password.
            raise ConfigError(f"{path}, line {number} is not of the form NAME=value. Correct it, or put # before it.")
        name, double_quoted, single_quoted, unquoted = match.groups(default="")
        variables[name] = double_quoted or single_quoted or unquoted.strip()
    return variables


def from_flags(settings: list[str]) -> dict[str, str]:
    """Return the variables that the --env flags name. NAME without a value takes this process's value."""
    variables = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not _NAME.fullmatch(name):
            raise ConfigError(f"--env: {name!r} is not a variable's name. Write --env NAME or --env NAME=VALUE.")
        if not equals and name not in os.environ:
            raise ConfigError(f"--env {name}: that variable is not set here. Export it, or write --env {name}=VALUE.")
        variables[name] = value if equals else os.environ[name]
    return variables
