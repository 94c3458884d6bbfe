"""`--config`, which takes a command's options from a YAML or TOML file. They become defaults, so that flags win."""

import tomllib
from pathlib import Path
from typing import Any

import typer

from stagewise.cli.data.file import File
from stagewise.cli.extras import require
from stagewise.errors import ConfigError, unknown

_LIMIT = 2**20
_NULLS = ("", "~", "null", "Null", "NULL")


def load(context: typer.Context, path: Path | None) -> None:
    """Make the file's values the defaults of the context's command."""
    if path is None:
        return
    parameters: dict[str, Any] = {}
    for parameter in context.command.params:
        flags = [flag.removeprefix("--") for flag in parameter.opts if flag.startswith("--")]
        parameters |= dict.fromkeys(flags or [str(parameter.metavar).rstrip(".").lower()], parameter)
    del parameters["config"]
    defaults: dict[str, Any] = {}
    for key, value in _read(File(path.expanduser())):
        name = key.strip().lower().removeprefix("--").replace("_", "-")
        if name not in parameters:
            raise ConfigError(f"{path}: {unknown('option', key[:60], parameters).partition(' Choose')[0]} See --help.")
        parameter = parameters[name]
        if parameter.name in defaults:
            raise ConfigError(f"{path} gives {key} twice. Keep one.")
        defaults[str(parameter.name)] = _as_text(parameter, value, f"{path}: {key}")
    context.default_map = {name: value for name, value in defaults.items() if value is not None}


def _as_text(parameter: Any, value: Any, place: str) -> Any:
    """Return a value as the text that would follow its flag, so that it is checked as that would be."""
    takes_several = parameter.multiple or parameter.nargs == -1
    items = value if isinstance(value, list) and takes_several else [value]
    if value is None:
        return None
    if any(item is None or isinstance(item, list | dict) for item in items):
        raise ConfigError(f"{place} takes {'a list of plain values' if takes_several else 'one plain value'}.")
    return list(map(str, items)) if takes_several else str(value)


def _read(file: File) -> list[tuple[str, Any]]:
    """Return the keys and the values at the top of the file."""
    suffix = file.path.suffix.lower()
    if suffix not in (".yaml", ".yml", ".toml"):
        raise ConfigError(f"Cannot tell the format of {file.path}. End its name with .yaml or .toml.")
    file.check()
    if file.path.stat().st_size > _LIMIT:
        raise ConfigError(
            f"{file.path} is larger than the limit of 1 MiB for --config. Give the file with the options."
        )
    text = "".join(file.lines())
    if suffix != ".toml":
        return _read_yaml(text, file.path)
    try:
        return list(tomllib.loads(text).items())
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{file.path} is not valid TOML: {error}. Correct it.") from None


def _read_yaml(text: str, path: Path) -> list[tuple[str, Any]]:
    """Read every scalar as text, and keep a repeated key. YAML's loaders would let it hide the first one."""
    require("yaml", "A YAML file")
    import yaml

    def value_of(node: Any, may_be_list: bool = True) -> Any:
        if isinstance(node, yaml.SequenceNode) and may_be_list:
            return [value_of(item, may_be_list=False) for item in node.value]
        if not isinstance(node, yaml.ScalarNode):
            return {}
        return None if node.value in _NULLS and node.style is None else node.value

    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}. Correct it.") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} has no options. Write one on each line, as in lr: 1e-4.")
    return [(str(value_of(key)), value_of(value)) for key, value in root.value]
