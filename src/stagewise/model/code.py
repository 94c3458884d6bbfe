"""Read from a function's bytecode which names it uses, and which it changes."""

import contextlib
import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_VARIABLE_STORES = ("STORE_GLOBAL", "STORE_DEREF", "DELETE_GLOBAL")
_ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_MUTATORS = frozenset(
    ("append", "appendleft", "extend", "insert", "update", "setdefault", "pop", "popleft", "remove", "clear")
)
_MOVES = ("to", "cuda", "type_as")
_SETTERS = frozenset(("setattr", "register_buffer"))


class Names(NamedTuple):
    """The names in a function's code, and in that of the functions within it."""

    read: frozenset[str]
    """Its globals, closure variables and attributes, and its strings, which may be meant for `getattr`."""
    called: frozenset[str]
    """The functions and methods that it calls, but for those that containers have too."""
    globals: tuple[str, ...]
    changed_variables: frozenset[str]
    """The globals and closure variables that it assigns to or changes in place."""
    changed_attributes: frozenset[str]


@functools.lru_cache(4096)
def names_of(code: types.CodeType) -> Names:
    codes = list(_nested(code))
    read = {name for own in codes for name in (*own.co_names, *own.co_freevars)}
    constants = (constant for own in codes for constant in own.co_consts)
    strings = {constant for constant in constants if isinstance(constant, str) and constant.isidentifier()}
    found = [instruction for own in codes for instruction in dis.get_instructions(own)]
    loaded = dict.fromkeys(own.argval for own in found if own.opname == "LOAD_GLOBAL")
    changes = [own for own in found if own.opname in (*_VARIABLE_STORES, *_ATTRIBUTE_STORES)]
    called, moved = set(), set()
    for instruction, subject in _with_subjects(found):
        name = instruction.argval
        if instruction.opname in _ATTRIBUTE_LOADS and name in _MOVES:
            moved.add((subject.argval, _line(subject)))
        elif instruction.opname.startswith("CALL"):
            called.add(subject.argval)
        elif _changes_in_place(instruction):
            changes.append(subject)
    changes = [own for own in changes if (own.argval, _line(own)) not in moved]  # as in `self.w = self.w.to(device)`
    variables = {own.argval for own in changes if "GLOBAL" in own.opname or own.argval in code.co_freevars}
    attributes = {own.argval for own in changes if own.opname in (*_ATTRIBUTE_STORES, *_ATTRIBUTE_LOADS)}
    if read & _SETTERS:
        attributes |= strings
    return Names(
        frozenset(read | strings),
        frozenset(called - _MUTATORS),
        tuple(loaded),
        frozenset(variables),
        frozenset(attributes),
    )


def variables_of(function: types.FunctionType) -> dict[str, Any]:
    """Return a function's closure variables and, unless it is a library's, the globals that it uses."""
    found = {}
    if not is_library(function.__module__):
        space = function.__globals__
        found = {name: space[name] for name in names_of(function.__code__).globals if name in space}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


def assigned_in(
    code: types.CodeType, instructions: tuple[str, ...] = (*_VARIABLE_STORES, *_ATTRIBUTE_STORES)
) -> Iterator[str]:
    """Yield the names of the globals, attributes and closure variables that code, or a function in it, assigns."""
    for own in _nested(code):
        for instruction in dis.get_instructions(own):
            is_local = instruction.opname == "STORE_DEREF" and instruction.argval in own.co_cellvars
            if instruction.opname in instructions and not is_local:
                yield instruction.argval


@functools.lru_cache(1024)
def is_library(module: str | None) -> bool:
    """Return whether a Python module is installed, and so is not the user's own code."""
    if module is None:
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    top = module.partition(".")[0]
    return top in sys.stdlib_module_names or top == "stagewise" or bool(file and is_installed(file))


def is_installed(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _with_subjects(instructions: list[dis.Instruction]) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    """Pair instructions with the load of what they act on, which is `log` for `append` in `self.log.append(x)`.

    That load is the latest to begin at the same place in the source.
    """
    latest: dict[tuple[Any, Any], dis.Instruction] = {}
    for instruction in instructions:
        position: Any = instruction.positions
        start = position.lineno, position.col_offset
        if start in latest:
            yield instruction, latest[start]
        if instruction.opname in (*_ATTRIBUTE_LOADS, "LOAD_GLOBAL", "LOAD_DEREF") and instruction.argval != "data":
            latest[start] = instruction


def _changes_in_place(instruction: dis.Instruction) -> bool:
    name = instruction.argval
    if instruction.opname in _ATTRIBUTE_LOADS:
        return name in _MUTATORS or (name.endswith("_") and not name.endswith("__"))
    return instruction.opname in _ITEM_STORES or (instruction.opname == "STORE_ATTR" and name == "data")


def _line(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None
