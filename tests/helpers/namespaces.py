"""Two hosts on one machine: namespaces joined by one link, and by nothing else.

They have no names, so any number may exist at once. Each lasts as long as a pipe from this process is open, and
the kernel then ends every process in it, however we end.
"""

import contextlib
import functools
import os
import shlex
import shutil
import subprocess
import time
from pathlib import Path

ADDRESSES = {"first": "192.0.2.1", "second": "192.0.2.2"}  # a range that is set aside for examples
PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"
_UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def _run(*command):
    done = subprocess.run(list(map(str, command)), env=os.environ | {"PATH": PATH}, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(map(str, command))}: {done.stderr.strip()}")
    return done.stdout


@functools.cache
def obstacle():
    """Why there can be no such hosts here, or nothing."""
    if os.geteuid():
        return "network namespaces need root"
    programs = ("ip", "tc", "unshare", "nsenter", "sshd", "ssh", "ssh-keygen")
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        return f"needs {', '.join(missing)} (Debian's iproute2, util-linux and openssh-server)"
    try:
        _run(*_UNSHARE, "ip", "link", "add", "type", "veth")
    except RuntimeError as error:
        return f"this system allows no network namespaces: {error}"
    return ""


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"It did not come about in {seconds} s.")
        time.sleep(0.1)


class Host:
    """As on Debian, its own name resolves to loopback."""

    def __init__(self, name, folder, stack):
        self.name, self.address, table = name, ADDRESSES[name], folder / f"{name}.hosts"
        known = {"localhost": "127.0.0.1"} | ADDRESSES | {name: "127.0.1.1"}
        table.write_text("".join(f"{address} {host}\n" for host, address in known.items()))
        script = f"""set -e
            echo {name} > /proc/sys/kernel/hostname
            mount --bind "$0" /etc/hosts
            mount -t tmpfs -o mode=755 none /run
            mkdir /run/sshd
            ip link set lo up
            echo ready
            read _"""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"PATH": PATH}}
        self.pid = stack.enter_context(holder := subprocess.Popen([*_UNSHARE, "sh", "-c", script, table], **pipes)).pid
        if holder.stdout.readline() != b"ready\n":
            raise RuntimeError(f"The namespaces of {name} could not be set up.")

    def inside(self, *command):
        """The command as it is run on this host, in our working folder."""
        spaces = ["--net", "--uts", "--mount", f"--pid=/proc/{self.pid}/ns/pid_for_children"]
        return ["nsenter", f"--target={self.pid}", *spaces, f"--wd={os.getcwd()}", *map(str, command)]

    def on_network(self, *command):
        """With only this host's network, so that the process is our own child, and gets our signals."""
        return ["nsenter", f"--target={self.pid}", "--net", *map(str, command)]

    def run(self, *command):
        return _run(*self.inside(*command))

    def command_lines(self):
        """Of the processes on this host's network."""
        network, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(folder / "ns/net") == network:
                    found.append((folder / "cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace"))
        return found


class Network:
    def __init__(self, folder, stack):
        self._folder = folder
        self.hosts = first, second = [Host(name, folder, stack) for name in ADDRESSES]
        _run(*first.on_network("ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second.pid))
        for host in self.hosts:
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "wire")
            host.run("ip", "link", "set", "wire", "up")

    @contextlib.contextmanager
    def cut(self):
        """Every packet is dropped, and neither host is told."""
        for host in self.hosts:
            host.run("tc", "qdisc", "add", "dev", "wire", "root", "pfifo", "limit", "0")
        try:
            yield
        finally:
            for host in self.hosts:
                host.run("tc", "qdisc", "delete", "dev", "wire", "root")

    def start_sshd(self):
        """Returns a configuration for ssh, in which the hosts are `node0` and `node1`."""
        key, host_key, known, server, client = (self._folder / n for n in ("key", "host_key", "known", "sshd", "ssh"))
        for path in (key, host_key):
            _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path)
        known.write_text("* " + host_key.with_suffix(".pub").read_text())
        settings = [f'HostKey "{host_key}"', f'AuthorizedKeysFile "{key}.pub"', "PidFile none", "StrictModes no"]
        server.write_text("\n".join([*settings, "AuthenticationMethods publickey", "PermitUserRC no", ""]))
        settings = [
            f'IdentityFile "{key}"',
            f'UserKnownHostsFile "{known}"',
            "IdentitiesOnly yes",
            "IdentityAgent none",
        ]
        aliases = [f"Host node{number}\nHostName {host.address}" for number, host in enumerate(self.hosts)]
        client.write_text("\n".join([*settings, "KexAlgorithms curve25519-sha256", *aliases, ""]))
        for host in self.hosts:
            host.run(shutil.which("sshd", path=PATH), "-f", server)
            wait_until(lambda host=host: ":0016 " in host.run("cat", "/proc/net/tcp"))
        return client


@contextlib.contextmanager
def network(folder):
    with contextlib.ExitStack() as stack:
        yield Network(Path(folder), stack)
