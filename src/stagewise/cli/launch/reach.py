"""How the launcher reaches a host, and how the hosts reach the first."""

import math
import shlex
import shutil
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

from stagewise.errors import ConfigError
from stagewise.utils.routes import address_towards, is_loopback

# The variables come first, as PYTHONPATH or LD_LIBRARY_PATH may be needed to import anything.
_BOOTSTRAP = (
    "import json, os, sys; os.environ.update(json.loads(sys.stdin.buffer.raw.readline())); "
    "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
)


def keeper(python: str) -> list[str]:
    """The command that reads a line of variables and a line of orders, and carries them out."""
    return [python, "-I", "-c", _BOOTSTRAP, "-P", "-c", "from stagewise.cli.launch.keeper import main; main()"]


def is_here(host: str) -> bool:
    return host.lower() in ("localhost", "127.0.0.1", socket.gethostname().lower())


class Ssh(NamedTuple):
    config: Path | None
    port: int | None
    patience: float

    def running(self, host: str, command: list[str]) -> list[str]:
        """In the folder of the same name as ours."""
        return [*self._start(), "-T", "--", host, f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(command)}"]

    def real_name(self, host: str) -> str:
        """Without a user, and with an alias of ssh's looked up. A name that only ssh can follow may lead back here."""
        settings = dict(line.partition(" ")[::2] for line in self._output("-G", "--", host).splitlines())
        name = settings.get("hostname", host.rpartition("@")[2])
        here = not address_towards([name]) and is_here(self._output("-T", "--", host, "uname -n").strip())
        return "localhost" if here else name

    def _output(self, *words: str) -> str:
        line = [*self._start(), *words]
        return subprocess.run(line, input="", capture_output=True, text=True, errors="replace").stdout

    def _start(self) -> list[str]:
        if not shutil.which("ssh"):
            raise ConfigError("There is no ssh here. Install OpenSSH's client, or start each host with --no-ssh.")
        options = {"BatchMode": "yes", "ConnectTimeout": math.ceil(self.patience)}
        options |= {"ServerAliveInterval": math.ceil(self.patience / 4), "ServerAliveCountMax": 3}
        words = ["ssh", *(word for name, value in options.items() for word in ("-o", f"{name}={value}"))]
        return words + ["-F", str(self.config)] * bool(self.config) + ["-p", str(self.port)] * bool(self.port)


def master_of(names: list[str]) -> str:
    """The first host. If its name means loopback here, it is this machine, and the others need another address."""
    own = address_towards(names[:1])
    return address_towards(names) or own if own and is_loopback(own) else names[0]
