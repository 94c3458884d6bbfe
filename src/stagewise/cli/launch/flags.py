"""The command line. DeepSpeed's spellings, with underscores, are taken too."""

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
from stagewise.cli.launch.reach import Ssh, is_here, keeper, master_of
from stagewise.errors import ConfigError

SETTINGS: dict[str, Any] = {
    "allow_interspersed_args": False,
    "ignore_unknown_options": True,  # `_program` refuses them, with a remedy
    "token_normalize_func": lambda flag: flag.replace("_", "-"),
}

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


def _flag(names: str, text: str = "", **more: Any) -> Any:
    return typer.Option(*names.split(), help=text, hidden=not text, show_default=False, **more)


def command(
    words: Annotated[list[str], typer.Argument(metavar="SCRIPT", help="And its arguments. Or: train MODEL DATA ...")],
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
    no_ssh_check: Annotated[bool, _flag("--no-ssh-check")] = False,  # there is no check but the start itself
) -> None:
    """Run a script in several processes, on this machine or on many. What follows SCRIPT is passed to it."""
    if words[0] in ("python", "python3") and not (module or no_python) and words[1:] and words[1:] != ["-m"]:
        module = words[1] == "-m"  # the command as it would be run alone
        words = words[1 + module :]
    program, arguments = _program(words, python, module, no_python), words[1:]
    if launcher.lower() not in ("ssh", "pdsh"):
        raise ConfigError(f"--launcher {launcher} is not supported. Leave it out, or start each host with --no-ssh.")
    if local_rank and no_local_rank:
        raise ConfigError("--local-rank and --no-local-rank contradict each other. Give one.")
    if 0 in (nodes, processes):
        raise ConfigError("--num-nodes and --num-gpus cannot be 0. Give 1 or more, or -1 for all.")
    nodes, processes = (None if count == -1 else count for count in (nodes, processes))
    known = read_hostfile(hostfile) if hostfile else {"localhost": list(range(processes or _local_slots()))}
    slots = select(known, include, exclude, nodes, processes)
    if no_ssh != (node is not None) or (node or 0) >= len(slots):
        raise ConfigError(f"--no-ssh and --node-rank go together. Give both, with a rank from 0 to {len(slots) - 1}.")
    remote = not no_ssh and (force_multi or len(slots) > 1 or not is_here(next(iter(slots))))
    ssh = Ssh(ssh_config, ssh_port, patience) if remote else None
    orders = Orders(program, arguments, local_rank, [], 0, 0, master, port, logs, patience if remote else None)
    shared = (variables.inherited() if remote else {}) | variables.chosen(env or [])
    if not no_ssh:  # launchers that are started one by one cannot agree on one
        shared["STAGEWISE_SECRET"] = secrets.token_hex(32)
    hosts = _hosts(slots, orders, shared, python, ssh, labelled=bool(hostfile))
    raise typer.Exit(Job().run(hosts if node is None else [hosts[node]]))


def _program(words: list[str], python: str, module: bool, no_python: bool) -> list[str]:
    """The command up to the script's name."""
    if (script := words[0]).startswith("-"):
        flag = script.partition("=")[0]
        if remedy := _REFUSED.get(flag.lstrip("-").replace("_", "-")):
            raise ConfigError(f"DeepSpeed's {flag} is not supported. {remedy}")
        raise ConfigError(f"Unknown option {flag}. See `stagewise launch --help`; the script's own go after its name.")
    if module and no_python:
        raise ConfigError("--module and --no-python contradict each other. Give one.")
    if module or no_python:
        return [script] if no_python else [python, "-u", "-m", script]
    if script == "train" and (os.path.isfile(script) or os.path.isfile("train/__main__.py")):
        raise ConfigError("`train` is a command of Stagewise and a script here. Write ./train or -m stagewise train.")
    return [python, "-u", "-m", "stagewise", script] if script == "train" else [python, "-u", script]


def _hosts(
    slots: Slots, orders: Orders, shared: dict[str, str], python: str, ssh: Ssh | None, labelled: bool
) -> list[Host]:
    names = [ssh.real_name(name) if ssh and place < 2 else name for place, name in enumerate(slots)]
    master = orders.master or (master_of(names) if len(names) > 1 else None)
    hosts = []
    for node, (name, own) in enumerate(slots.items()):
        place = {"CROSS_RANK": str(node), "CROSS_SIZE": str(len(slots)), "LOCAL_SIZE": str(len(own))}
        if own != list(range(len(own))):
            place["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, own))
        start = ssh.running(name, keeper(python)) if ssh else keeper(python)
        part = orders._replace(hosts=names, node=node, processes=len(own), master=master)
        hosts.append(Host(name if labelled else "", start, shared | place, part))
    return hosts


def _local_slots() -> int:
    """As many as a pipeline has ranks by default."""
    import torch

    return torch.cuda.device_count() or 2
