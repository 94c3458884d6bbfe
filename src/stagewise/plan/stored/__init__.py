"""Store schedules and plans as versioned JSON. docs/plans.md describes the two formats."""

import json
from collections import Counter
from typing import Any, ClassVar, Self

from stagewise.errors import ConfigError
from stagewise.plan.stored.files import PathLike, path_of, read
from stagewise.plan.stored.values import excerpt, from_data, to_data, version_of

MAX_BYTES = 32 * 2**20
_NEWEST_VERSION = 7

_USES = {"stagewise plan": "sw.Plan.load and plan=", "stagewise schedule": "sw.Schedule.load and schedule="}


class Stored:
    """The base of a dataclass that can be written as JSON and read back, with every field checked."""

    _kind: ClassVar[str]
    """What the format and the error messages call the object: "plan" or "schedule"."""

    def to_json(self) -> str:
        """Serialize the plan or schedule.

        Returns:
            JSON text from which `from_json` makes an equal object.

        Raises:
            ConfigError: The text could not be read again, because a field is invalid, or because it would have more
                than 32 MiB or 1,000,000 actions.
        """
        fields = sorted(to_data(self).items(), key=lambda pair: pair[0] == "units")  # The bulk goes last.
        text = _pretty({"format": f"stagewise {self._kind}", "version": version_of(self), **dict(fields)}) + "\n"
        try:
            self._parse(text)  # It is better to find out now than when the file is needed.
        except ConfigError as error:
            raise ConfigError(f"The {self._kind} cannot be stored. {error}") from None
        return text

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read a plan or schedule from JSON text, and check all of it.

        Args:
            text: What `to_json` returned. Bytes may be in UTF-8 or UTF-16.

        Returns:
            An object equal to the one that was serialized.

        Raises:
            ConfigError: The text is not this class's format, is of a newer version, is too large, or has a wrong
                field. The message names the place.
        """
        if not isinstance(text, str | bytes) or (isinstance(text, str) and text[-5:].lower() == ".json"):
            raise ConfigError(f"from_json takes JSON as text. For a file, use sw.{cls.__name__}.load(path).")
        return cls._read(text, "the text")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a plan or schedule from a file, and check all of it.

        Args:
            path: A `.json` file that `save` wrote. It may have been edited since.

        Returns:
            An object equal to the one that was saved.

        Raises:
            ConfigError: The file cannot be read, is not this class's format, is of a newer version, is larger than
                32 MiB, or has a wrong field. The message names the place.
        """
        if isinstance(path, Stored):
            raise ConfigError(f"Got a {path._kind} in place of a {cls._kind}'s path. Pass it as {path._kind}=.")
        if isinstance(path, str) and path.lstrip("\ufeff \t\r\n").startswith("{") and '"' in path:
            raise ConfigError(f"Got JSON in place of a file's path. Use sw.{cls.__name__}.from_json(text).")
        file = path_of(path)
        return cls._read(read(file, MAX_BYTES + 1), file)

    def _validate(self) -> None:
        """Raise `ConfigError` if fields that are each well-formed contradict each other."""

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
        record: Self = from_data(cls, _without_header(_decode(text), f"stagewise {cls._kind}"))
        record._validate()
        return record


def _decode(text: str | bytes) -> Any:
    if len(text) > MAX_BYTES:
        raise ConfigError(f"It is larger than {MAX_BYTES >> 20} MiB, which is the limit.")
    try:
        return json.loads(
            text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_unique_keys
        )
    except json.JSONDecodeError as error:
        raise ConfigError(_explain_bad_json(error)) from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"It is not text in UTF-8 or UTF-16, at byte {error.start}.") from None
    except RecursionError:
        raise ConfigError("Its lists or objects are nested too deeply.") from None
    except ConfigError:
        raise
    except ValueError:
        raise ConfigError("It has a number with thousands of digits.") from None


def _explain_bad_json(error: json.JSONDecodeError) -> str:
    if not (text := error.doc.strip()):
        return "It is empty."
    if text.startswith("<"):
        return "It is a picture or a page, and only the .json form can be read."
    fault = "is cut short" if text.startswith("{") and text.count("{") > text.count("}") else "is not JSON"
    return f"It {fault}: {error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}."


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ConfigError(f"An object has {excerpt(Counter(key for key, _ in pairs).most_common(1)[0][0])} twice.")
    return dict(pairs)


def _without_header(document: Any, wanted: str) -> dict[str, Any]:
    """Check the document's "format" and "version", and return its other fields."""
    kind = document.pop("format", None) if isinstance(document, dict) else None
    if kind != wanted:
        if isinstance(kind, str) and kind in _USES:
            raise ConfigError(f"It holds a {kind.split()[1]}, which is for {_USES[kind]}.")
        raise ConfigError(f'It is other JSON, without "format": "{wanted}".')
    version = document.pop("version", None)
    if type(version) not in (int, float) or not version >= 1 or version % 1:
        raise ConfigError(f"version is {excerpt(version)}, but must be a whole number from 1 up.")
    if version > _NEWEST_VERSION:
        raise ConfigError(
            f"It has version {excerpt(version)}, and this Stagewise reads {_NEWEST_VERSION}. Upgrade Stagewise."
        )
    return document


def _pretty(data: Any, indent: str = "") -> str:
    """Format as `json.dumps(indent=2)` would, but with a list of numbers on one line, and a unit on a few."""
    inner = indent + "  "
    if isinstance(data, dict) and len(indent) < 4:
        lines = [f"{inner}{json.dumps(key)}: {_pretty(item, inner)}" for key, item in data.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(data, list) and any(isinstance(item, dict) or " " in str(item) for item in data):
        return "[\n" + ",\n".join(inner + _compact(item, inner) for item in data) + f"\n{indent}]"
    return json.dumps(data)


def _compact(data: Any, indent: str) -> str:
    """Format an object with its simple fields on one line, and each list or object on a line of its own."""
    if not isinstance(data, dict):
        return json.dumps(data)
    nested = {key: item for key, item in data.items() if isinstance(item, list | dict)}
    lines = [{key: item for key, item in data.items() if key not in nested}, *({k: v} for k, v in nested.items())]
    return "{" + f",\n{indent} ".join(json.dumps(line)[1:-1] for line in lines if line) + "}"
