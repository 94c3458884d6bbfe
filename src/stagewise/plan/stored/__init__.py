"""Schedules and plans as versioned JSON. docs/plans.md describes the two formats."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from stagewise.errors import ConfigError
from stagewise.plan.stored.files import PathLike, path_of, read
from stagewise.plan.stored.values import plain, shown, typed, version_of

MOST_BYTES = 32 * 2**20

_USES = {"stagewise plan": "sw.Plan.load and plan=", "stagewise schedule": "sw.Schedule.load and schedule="}


class Stored:
    """A dataclass that goes to and from JSON."""

    _kind: ClassVar[str]
    _newest: ClassVar[int] = 1
    """The latest version of its format."""

    def to_json(self) -> str:
        """Text from which `from_json` makes an equal object."""
        fields = sorted(plain(self).items(), key=lambda pair: pair[0] == "units")  # the bulk goes last
        text = _laid_out({"format": f"stagewise {self._kind}", "version": version_of(self), **dict(fields)}) + "\n"
        try:
            self._parse(text)  # now is a better time to find out than when it is needed
        except ConfigError as error:
            raise ConfigError(f"The {self._kind} cannot be stored. {error}") from None
        return text

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """From what `to_json` gave, checked."""
        if not isinstance(text, str | bytes) or (isinstance(text, str) and text[-5:].lower() == ".json"):
            raise ConfigError(f"from_json takes JSON as text. For a file, use sw.{cls.__name__}.load(path).")
        return cls._read(text, "the text")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """From a `.json` file that `save` wrote, checked."""
        if isinstance(path, Stored):
            raise ConfigError(f"Got a {path._kind} in place of a {cls._kind}'s path. Pass it as {path._kind}=.")
        if isinstance(path, str) and path.lstrip("\ufeff \t\r\n").startswith("{") and '"' in path:
            raise ConfigError(f"Got JSON in place of a file's path. Use sw.{cls.__name__}.from_json(text).")
        file = path_of(path)
        return cls._read(read(file, MOST_BYTES + 1), file)

    def _faults(self) -> Iterator[str]:
        """How fields that are each well-formed contradict each other. Only the first is asked for."""
        return iter(())

    @classmethod
    def _read(cls, text: str | bytes, source: object) -> Self:
        try:
            return cls._parse(text)
        except ConfigError as error:
            raise ConfigError(
                f"Cannot read a {cls._kind} from {source}. {error} Correct that, or save the {cls._kind} anew."
            ) from None

    @classmethod
    def _parse(cls, text: str | bytes) -> Self:
        found: Self = typed(cls, _body(_decoded(text), f"stagewise {cls._kind}", cls._newest))
        for fault in found._faults():
            raise ConfigError(fault)
        return found


def _decoded(text: str | bytes) -> Any:
    if len(text) > MOST_BYTES:
        raise ConfigError(f"It is larger than {MOST_BYTES >> 20} MiB, which is the limit.")
    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise ConfigError(_not_json(error)) from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"It is not text in UTF-8 or UTF-16, at byte {error.start}.") from None
    except RecursionError:
        raise ConfigError("Its lists or objects are nested too deeply.") from None
    except ConfigError:
        raise
    except ValueError:
        raise ConfigError("It has a number with thousands of digits.") from None


def _not_json(error: json.JSONDecodeError) -> str:
    if not (text := error.doc.strip()):
        return "It is empty."
    if text.startswith("<"):
        return "It is a picture or a page, and only the .json form can be read."
    what = "is cut short" if text.startswith("{") and text.count("{") > text.count("}") else "is not JSON"
    return f"It {what}: {error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}."


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ConfigError(f"An object has {shown(Counter(key for key, _ in pairs).most_common(1)[0][0])} twice.")
    return found


def _body(document: Any, wanted: str, newest: int) -> dict[str, Any]:
    kind = document.pop("format", None) if isinstance(document, dict) else None
    if kind != wanted:
        if isinstance(kind, str) and kind in _USES:
            raise ConfigError(f"It holds a {kind.split()[1]}, which is for {_USES[kind]}.")
        raise ConfigError(f'It is other JSON, without "format": "{wanted}".')
    version = document.pop("version", None)
    if type(version) not in (int, float) or not version >= 1 or version % 1:
        raise ConfigError(f"version is {shown(version)}, but must be a whole number from 1 up.")
    if version > newest:
        raise ConfigError(f"It has version {shown(version)}, and this Stagewise reads {newest}. Upgrade Stagewise.")
    return document


def _laid_out(data: Any, indent: str = "") -> str:
    """As `json.dumps(indent=2)` would, but with a list of numbers on one line, and a unit on a few."""
    inner = indent + "  "
    if isinstance(data, dict) and len(indent) < 4:
        lines, ends = [f"{json.dumps(key)}: {_laid_out(item, inner)}" for key, item in data.items()], "{}"
    elif isinstance(data, list) and any(isinstance(item, dict) or " " in str(item) for item in data):
        lines, ends = [_compact(item, inner) for item in data], "[]"
    else:
        return json.dumps(data)
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{ends[1]}"


def _compact(data: Any, indent: str) -> str:
    """An object's simple fields share a line, and each other has its own."""
    if not isinstance(data, dict):
        return json.dumps(data)
    nested = {key: item for key, item in data.items() if isinstance(item, list | dict)}
    lines = [{key: item for key, item in data.items() if key not in nested}, *({k: v} for k, v in nested.items())]
    return "{" + f",\n{indent} ".join(json.dumps(line)[1:-1] for line in lines if line) + "}"
