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
_DEVICE_MOVES = ("to", "cuda", "type_as")
_SETTERS = frozenset(("setattr", "register_buffer"))


class Names(NamedTuple):
    """The names in a function's code, including the code of the functions that are nested in it."""

    read: frozenset[str]
    """The globals, closure variables and attributes that it uses, and its strings, which may be meant for `getattr`."""
    called: frozenset[str]
    """The functions and methods that it calls, except the mutating methods of containers, such as `append`."""
    globals: tuple[str, ...]
    """The globals that it loads, in order."""
    changed_variables: frozenset[str]
    """The globals and closure variables that it assigns to or changes in place."""
    changed_attributes: frozenset[str]


@functools.lru_cache(4096)
def names_of(code: types.CodeType) -> Names:
    """Return the names that a code object reads, calls and changes."""
    codes = list(nested_code(code))
    read = {name for nested in codes for name in (*nested.co_names, *nested.co_freevars)}
    constants = (constant for nested in codes for constant in nested.co_consts)
    strings = {constant for constant in constants if isinstance(constant, str) and constant.isidentifier()}
    instructions = [op for nested in codes for op in dis.get_instructions(nested)]
    loaded = dict.fromkeys(op.argval for op in instructions if op.opname == "LOAD_GLOBAL")
    changes = [op for op in instructions if op.opname in (*_VARIABLE_STORES, *_ATTRIBUTE_STORES)]
    called, moved = set(), set()
    for instruction, subject in _with_subjects(instructions):
        if instruction.opname in _ATTRIBUTE_LOADS and instruction.argval in _DEVICE_MOVES:
            moved.add((subject.argval, _line(subject)))
        elif instruction.opname.startswith("CALL"):
            called.add(subject.argval)
        elif _changes_in_place(instruction):
            changes.append(subject)
    # A mere move, as in `self.w = self.w.to(device)`, does not count as a change.
    changes = [op for op in changes if (op.argval, _line(op)) not in moved]
    variables = {op.argval for op in changes if "GLOBAL" in op.opname or op.argval in code.co_freevars}
    attributes = {op.argval for op in changes if op.opname in (*_ATTRIBUTE_STORES, *_ATTRIBUTE_LOADS)}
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
    variables = {}
    if not is_library(function.__module__):
        namespace = function.__globals__
        variables = {name: namespace[name] for name in names_of(function.__code__).globals if name in namespace}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell has no value yet
            variables[name] = cell.cell_contents
    return variables


def assigned_in(
    code: types.CodeType, instructions: tuple[str, ...] = (*_VARIABLE_STORES, *_ATTRIBUTE_STORES)
) -> Iterator[str]:
    """Yield the names of the globals, attributes and closure variables that code, or a function in it, assigns."""
    for nested in nested_code(code):
        for instruction in dis.get_instructions(nested):
            is_local = instruction.opname == "STORE_DEREF" and instruction.argval in nested.co_cellvars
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
    """Return whether a source file is in the standard library or in site-packages."""
    return file.startswith(_LIBRARIES)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield a code object, and then those of all the functions that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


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
