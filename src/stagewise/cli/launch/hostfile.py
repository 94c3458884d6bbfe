"""Choose the hosts of a job and their slots, from a hostfile and filters in DeepSpeed's formats."""

import re
from pathlib import Path

from stagewise.cli.launch.lines import numbered_lines
from stagewise.errors import ConfigError, unknown

Slots = dict[str, list[int]]
"""Each host's slots, which are its GPUs' indices. Hosts and slots are in the order of their processes' ranks."""

MOST_SLOTS = 1024

_LINE = re.compile(r"(\S+)\s+slots\s*=\s*([0-9]{1,9})(?!\S)(?!.*\bslots\s*=).*", re.IGNORECASE)
_NAME = re.compile(r"\w[\w.@:-]*", re.ASCII)  # ssh cannot take such a name for an option, nor a shell for syntax.
_PICK = re.compile(r"([^:]+)(?::([0-9]{1,9}(?:,[0-9]{1,9})*))?")


def read_hostfile(path: Path) -> Slots:
    """Read a file with a line `name slots=N` for each host."""
    hosts: Slots = {}
    first_lines: dict[str, int] = {}
    for number, line in numbered_lines(path):
        place = f"{path}, line {number}"
        match = _LINE.fullmatch(line.partition("#")[0])
        if not match:
            raise ConfigError(f"{place}: {line[:80]!r} is not of the form `name slots=N`. Write one host a line so.")
        name = match[1]
        count = int(match[2])
        if not _NAME.fullmatch(name):
            raise ConfigError(f"{place}: {name[:80]!r} is not a host's name. Write a name or address, as for ssh.")
        if not 1 <= count <= MOST_SLOTS:
            raise ConfigError(
                f"{place}: slots={count}. Give 1 to {MOST_SLOTS}, or put # before a host to leave it out."
            )
        first = first_lines.setdefault(name.lower(), number)
        if first != number:
            raise ConfigError(f"{place}: {name} is on line {first} too. Give each host once, with all its slots.")
        hosts[name] = list(range(count))
    if not hosts:
        raise ConfigError(f"{path} names no host. Write a line `name slots=N` for each.")
    return hosts


def select(hosts: Slots, include: str, exclude: str, nodes: int | None, processes: int | None) -> Slots:
    """Return the hosts and slots that --include, --exclude, or --num-nodes and --num-gpus leave."""
    if sum(map(bool, (include, exclude, nodes or processes))) > 1:
        raise ConfigError("Give only one of --include, --exclude, and the counts --num-nodes and --num-gpus.")
    if nodes and nodes > len(hosts):
        raise ConfigError(f"--num-nodes is {nodes}, but there are only {len(hosts)}. Add hosts to the hostfile.")
    wanted = _parse_filter(hosts, include, "--include") if include else hosts
    unwanted = _parse_filter(hosts, exclude, "--exclude") if exclude else {}
    left = {name: [slot for slot in wanted.get(name, ()) if slot not in unwanted.get(name, ())] for name in hosts}
    if not any(left.values()):
        raise ConfigError(f"--exclude {exclude} leaves no slot. Exclude fewer.")
    selected = {name: slots for name, slots in list(left.items())[:nodes] if slots}
    if processes:
        return {name: list(range(processes)) for name in selected}
    return selected


def _parse_filter(hosts: Slots, text: str, flag: str) -> Slots:
    """Return the slots that a filter such as `hostA@hostB:0,2` names. A host without numbers means all its slots."""
    picked: Slots = {}
    for part in text.split("@"):
        match = _PICK.fullmatch("".join(part.split()))
        if not match:
            raise ConfigError(f"{flag}: {part!r} is neither a host nor a host with slots. Write hostA@hostB:0,2.")
        name = match[1]
        if name not in hosts:
            raise ConfigError(f"{flag}: {unknown('host', name, hosts)}")
        slots = list(map(int, match[2].split(","))) if match[2] else hosts[name]
        if max(slots) not in hosts[name]:
            raise ConfigError(f"{flag}: {name} has no slot {max(slots)}. Choose from 0 to {hosts[name][-1]}.")
        picked[name] = list(dict.fromkeys([*picked.get(name, ()), *slots]))
    return picked
