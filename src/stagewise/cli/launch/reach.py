"""Build the commands that start a keeper here or over ssh, and find the address at which the hosts reach the first."""

import math
import shlex
import shutil
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

from stagewise.errors import ConfigError
from stagewise.utils.routes import address_towards, is_loopback

# This program sets the variables and then starts Python anew, since importing anything may need PYTHONPATH or
# LD_LIBRARY_PATH.
_BOOTSTRAP = (
    "import json, os, sys; os.environ.update(json.loads(sys.stdin.buffer.raw.readline())); "
    "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
)


def keeper_command(python: str) -> list[str]:
    """Return the command that starts a keeper. It reads a line of variables and a line of orders from its input."""
    return [python, "-I", "-c", _BOOTSTRAP, "-P", "-c", "from stagewise.cli.launch.keeper import main; main()"]


def is_here(host: str) -> bool:
    """Return whether `host` is a name of this machine."""
    return host.lower() in ("localhost", "127.0.0.1", socket.gethostname().lower())


class Ssh(NamedTuple):
    """Runs ssh with the launcher's options. It gives up on a host that is silent for about `patience` seconds."""

    config: Path | None
    port: int | None
    patience: float

    def command_on(self, host: str, command: list[str]) -> list[str]:
        """Return the ssh command that runs `command` on `host`, in a working folder with the same path as here."""
        return [*self._ssh(), "-T", "--", host, f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(command)}"]

    def real_name(self, host: str) -> str:
        """Return the host's name without a user, and with any alias in ssh's configuration resolved."""
        settings = dict(line.partition(" ")[::2] for line in self._output("-G", "--", host).splitlines())
        name = settings.get("hostname", host.rpartition("@")[2])
        # A name that only ssh can follow may lead back to this machine.
        if not address_towards([name]) and is_here(self._output("-T", "--", host, "uname -n").strip()):
            return "localhost"
        return name

    def _output(self, *words: str) -> str:
        """Run ssh with these arguments, and return what it prints."""
        line = [*self._ssh(), *words]
        return subprocess.run(line, input="", capture_output=True, text=True, errors="replace").stdout

    def _ssh(self) -> list[str]:
        """Return the start of every ssh command: the program and its options."""
        if not shutil.which("ssh"):
            raise ConfigError("There is no ssh here. Install OpenSSH's client, or start each host with --no-ssh.")
        words = ["ssh", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={math.ceil(self.patience)}"]
        words += ["-o", f"ServerAliveInterval={math.ceil(self.patience / 4)}", "-o", "ServerAliveCountMax=3"]
        if self.config:
            words += ["-F", str(self.config)]
        if self.port:
            words += ["-p", str(self.port)]
        return words


def master_of(names: list[str]) -> str:
    """Return the name or address at which all hosts can reach the first of `names`."""
    address = address_towards(names[:1])
    if address and is_loopback(address):
        # The first host is this machine, and its name means loopback here. The others need an address on their route.
        return address_towards(names) or address
    return names[0]
