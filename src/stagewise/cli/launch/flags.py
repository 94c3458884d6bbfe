"""The launcher's command line. It also accepts DeepSpeed's spellings, which have underscores in place of hyphens."""

import logging
import os
import secrets
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from stagewise.cli.launch import variables
from stagewise.cli.launch.hostfile import MOST_SLOTS, Slots, read_hostfile, select
from stagewise.cli.launch.job import Host, Job
from stagewise.cli.launch.orders import Orders
from stagewise.cli.launch.reach import Ssh, is_here, keeper_command, master_of
from stagewise.errors import ConfigError

logger = logging.getLogger(__name__)

SETTINGS: dict[str, Any] = {
    "allow_interspersed_args": False,
    "ignore_unknown_options": True,  # `_program` refuses them, and suggests a remedy.
    "token_normalize_func": lambda flag: flag.replace("_", "-"),
}
"""The context settings with which `command` must be registered."""

_REFUSED = {
    "launcher-args": "Put options for ssh in a file, and name it with --ssh-config.",
    "bind-cores-to-rank": "Bind each process in the script, with os.sched_setaffinity.",
    "bind-core-list": "Bind each process in the script, with os.sched_setaffinity.",
    "autotuning": 'The planner tunes a pipeline; see microbatches="auto".',
    "elastic-training": "Start the job again from a checkpoint, which loads on any number of ranks.",
    "min-elastic-nodes": "Use --num-nodes.",
    "max-elastic-nodes": "Use --num-nodes.",
    "save-pid": "Have the shell note the launcher's process; SIGTERM to that ends the job.",
    "venv-script": "Name the environment's interpreter with --python.",
    "comment": "It is for Slurm, under which each task can run `stagewise launch --no-ssh`.",
    "account": "It is for Slurm, under which each task can run `stagewise launch --no-ssh`.",
}
"""The flags of DeepSpeed's launcher that are not supported, each with what to do instead."""


def _flag(names: str, text: str = "", **settings: Any) -> Any:
    """Declare an option with the space-separated `names`. Without a help `text`, it is hidden."""
    return typer.Option(*names.split(), help=text, hidden=not text, show_default=False, **settings)


def command(
    words: Annotated[list[str], typer.Argument(metavar="SCRIPT", help="And its arguments. Or: train ..., or doctor.")],
    hostfile: Annotated[Path | None, _flag("--hostfile -H", "Lines of `name slots=N`. Default: this machine.")] = None,
    include: Annotated[str, _flag("--include -i", "Only these hosts and slots: hostA@hostB:0,2")] = "",
    exclude: Annotated[str, _flag("--exclude -e", "All but these.")] = "",
    nodes: Annotated[int | None, _flag("--num-nodes", "Only the first so many hosts.", min=-1)] = None,
    processes: Annotated[
        int | None,
        _flag("--num-gpus --num-accelerators", "Processes on each host. Default: its slots.", min=-1, max=MOST_SLOTS),
    ] = None,
    module: Annotated[bool, _flag("--module -m", "SCRIPT is a module, as for python -m.")] = False,
    no_python: Annotated[bool, _flag("--no-python", "SCRIPT is a program of its own.")] = False,
    python: Annotated[str, _flag("--python", "The hosts' interpreter. Default: this one's path.")] = sys.executable,
    env: Annotated[list[str] | None, _flag("--env", "A variable for every host.", metavar="NAME[=VALUE]")] = None,
    local_rank: Annotated[bool, _flag("--local-rank", "Pass --local_rank=N before the script's arguments.")] = False,
    master: Annotated[str | None, _flag("--master-addr", "Where the others reach the first host.")] = None,
    port: Annotated[int | None, _flag("--master-port", "Default: 29500, or any on one host.", min=1, max=65535)] = None,
    ssh_port: Annotated[int | None, _flag("--ssh-port", "The port of the hosts' sshd.", min=1, max=65535)] = None,
    ssh_config: Annotated[Path | None, _flag("--ssh-config", "In place of ~/.ssh/config.", exists=True)] = None,
    patience: Annotated[int, _flag("--patience", "Seconds until a silent host is lost. Default: 60.", min=2)] = 60,
    no_ssh: Annotated[bool, _flag("--no-ssh", "Start only this host's part, which --node-rank names.")] = False,
    node: Annotated[int | None, _flag("--node-rank", "This host's place among the hosts, from 0.", min=0)] = None,
    force_multi: Annotated[bool, _flag("--force-multi", "Use ssh even if this machine is the only host.")] = False,
    logs: Annotated[str | None, _flag("--enable-each-rank-log", "Send output to files in this folder.")] = None,
    launcher: Annotated[str, _flag("--launcher")] = "ssh",
    no_local_rank: Annotated[bool, _flag("--no-local-rank")] = False,
    no_ssh_check: Annotated[bool, _flag("--no-ssh-check")] = False,  # There is no separate check to skip.
) -> None:
    """Run a script in several processes, on this machine or on many. What follows SCRIPT is passed to it."""
    if words[0] in ("python", "python3") and not (module or no_python) and words[1:] not in ([], ["-m"]):
        # The user has written the command as it would be run without the launcher.
        module = words[1] == "-m"
        words = words[2:] if module else words[1:]
    program = _program(words[0], python, module, no_python)
    if launcher.lower() not in ("ssh", "pdsh"):
        raise ConfigError(f"--launcher {launcher} is not supported. Leave it out, or start each host with --no-ssh.")
    if local_rank and no_local_rank:
        raise ConfigError("--local-rank and --no-local-rank contradict each other. Give one.")
    if 0 in (nodes, processes):
        raise ConfigError("--num-nodes and --num-gpus cannot be 0. Give 1 or more, or -1 for all.")
    if nodes == -1:
        nodes = None
    if processes == -1:
        processes = None
    available = read_hostfile(hostfile) if hostfile else {"localhost": list(range(processes or _local_slots()))}
    slots = select(available, include, exclude, nodes, processes)
    if no_ssh != (node is not None) or (node or 0) >= len(slots):
        raise ConfigError(f"--no-ssh and --node-rank go together. Give both, with a rank from 0 to {len(slots) - 1}.")
    remote = not no_ssh and (force_multi or len(slots) > 1 or not is_here(next(iter(slots))))
    ssh = Ssh(ssh_config, ssh_port, patience) if remote else None
    orders = Orders(
        program=program,
        arguments=words[1:],
        local_rank=local_rank,
        hosts=[],  # `_hosts` fills in this field and the next two for each host.
        node=0,
        processes=0,
        master=master,
        port=port,
        logs=logs,
        patience=patience if remote else None,
    )
    shared = variables.inherited() if remote else {}
    shared |= variables.from_flags(env or [])
    if not no_ssh:  # Launchers that are started one by one cannot agree on a secret.
        shared["STAGEWISE_SECRET"] = secrets.token_hex(32)
    hosts = _hosts(slots, orders, shared, python, ssh, labelled=bool(hostfile))
    raise typer.Exit(Job().run(hosts if node is None else [hosts[node]]))


def _program(script: str, python: str, module: bool, no_python: bool) -> list[str]:
    """Return the command that runs `script`, without the script's arguments."""
    if script.startswith("-"):  # The parser takes the first option that it does not know for the script.
        flag = script.partition("=")[0]
        if remedy := _REFUSED.get(flag.lstrip("-").replace("_", "-")):
            raise ConfigError(f"DeepSpeed's {flag} is not supported. {remedy}")
        raise ConfigError(f"Unknown option {flag}. See `stagewise launch --help`; the script's own go after its name.")
    if module and no_python:
        raise ConfigError("--module and --no-python contradict each other. Give one.")
    if no_python:
        return [script]
    if module:
        return [python, "-u", "-m", script]
    if script not in ("train", "doctor"):
        return [python, "-u", script]
    if os.path.isfile(script) or os.path.isfile(f"{script}/__main__.py"):
        raise ConfigError(
            f"`{script}` is a command of Stagewise and a script here. Write ./{script} or -m stagewise {script}."
        )
    return [python, "-u", "-m", "stagewise", script]


def _hosts(
    slots: Slots, orders: Orders, shared: dict[str, str], python: str, ssh: Ssh | None, labelled: bool
) -> list[Host]:
    """Return each host's command, variables and orders. `shared` has the variables that all hosts get."""
    names = list(slots)
    if ssh:
        # Each look-up runs ssh, and the first two hosts are enough to find the route between the hosts.
        names[:2] = [ssh.real_name(name) for name in names[:2]]
    master = orders.master or None
    if master is None and len(names) > 1:
        master = master_of(names)
        logger.info("The hosts will reach the first one at %s.", master)
    hosts = []
    for node, (name, host_slots) in enumerate(slots.items()):
        count = len(host_slots)
        environment = shared | {"CROSS_RANK": str(node), "CROSS_SIZE": str(len(slots)), "LOCAL_SIZE": str(count)}
        if host_slots != list(range(count)):
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, host_slots))
        start = ssh.command_on(name, keeper_command(python)) if ssh else keeper_command(python)
        host_orders = orders._replace(hosts=names, node=node, processes=count, master=master)
        hosts.append(Host(name if labelled else "", start, environment, host_orders))
    return hosts


def _local_slots() -> int:
    """Return this machine's default count of processes, which is also a pipeline's default count of ranks."""
    from stagewise.utils import accelerator  # it imports torch, which takes seconds

    return accelerator.count() or 2
