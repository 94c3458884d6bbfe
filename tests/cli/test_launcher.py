"""`stagewise launch`: what it reads and refuses, and jobs on this machine. Those over ssh are in test_hosts.py."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import typer
from processes import assert_ended, environment, python, write

import stagewise as sw
from stagewise.cli.launch import SETTINGS, command, torchrun
from stagewise.cli.launch.hostfile import read_hostfile
from stagewise.cli.launch.job import Job
from stagewise.cli.launch.orders import GRACE, Orders
from stagewise.cli.launch.reach import Ssh
from stagewise.cli.launch.variables import read_variables


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Return a function that gives the hosts which a command line would start, without starting any."""
    app = typer.Typer()
    started = []
    app.command(context_settings=SETTINGS)(command)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(Job, "run", lambda _, hosts: started.append(hosts) or 0)
    monkeypatch.setattr("stagewise.cli.launch.reach.shutil.which", lambda name: name)
    monkeypatch.setattr("stagewise.cli.launch.reach.Ssh.real_name", lambda _, host: host)
    monkeypatch.setattr("stagewise.cli.launch.flags.master_of", lambda names: names[0])
    Path("hosts").write_text("a slots=2\nb slots=4\nc slots=1\n")

    def plan(line):
        app(line.split(), standalone_mode=False)
        return started.pop()

    return plan


def test_a_hostfile_as_people_save_it(tmp_path):
    text = "\ufeff# ours\r\n\r\nworker-1\tslots=2  # slots=8\r\n  me@10.0.0.2 slots = 1 max_slots=4\r\nc slots=01#"
    (path := tmp_path / "hosts").write_bytes(text.encode() + b" caf\xe9")
    assert list(read_hostfile(path).items()) == [("worker-1", [0, 1]), ("me@10.0.0.2", [0]), ("c", [0])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a slots=1\n\nb\n", "line 3: 'b' is not of the form"),
        ("a slots=2.5", "line 1"),
        ("a slots=2 b slots=2", "line 1"),
        ("a slots=0", "line 1: slots=0"),
        ("a slots=999999", "1 to 1024"),
        ("a slots=1\nA slots=1", "line 2: A is on line 1 too"),
        ("-oProxyCommand=x slots=1", "line 1: .* not a host's name"),
        ("a;b slots=1", "not a host's name"),
        ("# none", "names no host"),
        ("a\0 \0", "UTF-8"),
        pytest.param("#" * 2**21, "longer than", id="long"),
    ],
)
def test_a_bad_hostfile(tmp_path, text, message):
    (path := tmp_path / "hosts").write_text(text)
    with pytest.raises(sw.ConfigError, match=message):
        read_hostfile(path)


def test_a_file_of_variables(tmp_path):
    (path := tmp_path / "env").write_text("# ours\r\nA=b=c#d # e\nexport B = \"$x #y\"\nC= # none\nD='1' '2'\n")
    assert read_variables(path) == {"A": "b=c#d", "B": "$x #y", "C": "", "D": "'1' '2'"}
    path.write_text("A=1\npassword\n")
    with pytest.raises(sw.ConfigError, match="line 2 is not"):
        read_variables(path)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--launcher pdsh --no_ssh_check --no_local_rank --num_nodes -1", {"a": 2, "b": 4, "c": 1}),
        ("--num_nodes 2 --num_gpus 3", {"a": 3, "b": 3}),
        ("-i b:3,1@a", {"a": 2, "b": "3,1"}),
        ("--exclude=a@b:0", {"b": "1,2,3", "c": 1}),
        ("--no_ssh --node_rank 1", {"b": 4}),
    ],
)
def test_choosing_hosts_and_slots(plan, flags, expected):
    hosts = plan(f"--hostfile=hosts {flags} s.py")
    assert {h.label: h.variables.get("CUDA_VISIBLE_DEVICES", h.orders.processes) for h in hosts} == expected
    for host in hosts:
        assert host.orders.hosts[host.orders.node] == host.label
        assert host.orders.master == host.orders.hosts[0]
        assert (host.command[-3:-1] == ["--", host.label]) == ("--node_rank" not in flags)


def test_what_is_run_and_where(plan):
    assert plan("-m stagewise.compat s.py")[0].orders.program[1:] == ["-u", "-m", "stagewise.compat"]
    assert plan("python -m stagewise.compat s.py")[0].orders[:2] == plan("-m stagewise.compat s.py")[0].orders[:2]
    assert plan("python3 s.py -m")[0].orders[:2] == plan("s.py -m")[0].orders[:2]
    assert plan("--no_python ./tool")[0].orders.program == ["./tool"]
    orders = plan("train gpt2 text.txt -m")[0].orders
    assert (orders.program[2:], orders.arguments) == (["-m", "stagewise", "train"], ["gpt2", "text.txt", "-m"])
    Path("train").touch()
    with pytest.raises(sw.ConfigError, match=r"\./train"):
        plan("train gpt2 text.txt")
    Path("here").write_text("localhost slots=3")
    (near,), (far,) = plan("-H here s.py"), plan("-H here --force_multi --ssh_port 2222 s.py")
    assert (near.command[0], far.command[0], "2222" in far.command) == (sys.executable, "ssh", True)
    assert near.variables["STAGEWISE_SECRET"] != far.variables["STAGEWISE_SECRET"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--launcher slurm", "--launcher slurm is not supported"),
        ("--launcher_args=-x", "DeepSpeed's --launcher_args is not supported"),
        ("--bind_cores_to_rank", "DeepSpeed's --bind_cores_to_rank is not supported"),
        ("--hostfil x", "Unknown option --hostfil"),
        ("-H absent", "absent cannot be read"),
        ("-H hosts -i a -e b", "only one of"),
        ("-H hosts -i a --num_gpus 1", "only one of"),
        ("-H hosts -i d", "Unknown host 'd'"),
        ("-H hosts -i a:2", "a has no slot 2"),
        ("-H hosts -i a:x", "hostA@hostB"),
        ("-H hosts -e a@b@c", "leaves no slot"),
        ("-H hosts --num_nodes 4", "only 3"),
        ("-H hosts --no_ssh", "go together"),
        ("-H hosts --no_ssh --node_rank 3", "from 0 to 2"),
        ("--num_gpus 0", "cannot be 0"),
        ("--env NOT_SET_ANYWHERE", "not set here"),
        ("--env 1=2", "not a variable's name"),
        ("--local_rank --no_local_rank", "contradict"),
        ("-m --no_python", "contradict"),
    ],
)
def test_what_is_refused(plan, flags, message):
    with pytest.raises(sw.ConfigError, match=message):
        plan(f"{flags} s.py")


def test_the_launcher_does_without_torch():
    python("-c", "import sys, stagewise.cli.launch.keeper; assert 'torch' not in sys.modules")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_job_on_this_machine(tmp_path, ending):
    script = write(
        tmp_path,
        """
        import json, os, sys, time
        told = [os.getpid(), sys.argv[1:], *map(os.environ.get, ["MASTER_PORT", "MASTER_ADDR", "WORLD_SIZE"])]
        sys.stdout.write(json.dumps(told) + "\\n")
        time.sleep(170)
        """,
    )
    words = ["", "a  b", "'\"", "$$", "${local_rank}", "--", "--help", "--num_gpus", "--n", "-m", "*", "\\", "\udce9"]
    line = [sys.executable, "-m", "stagewise", "launch", "--num_gpus", "2", "--local_rank", script, *words]
    with subprocess.Popen(line, env=environment(), stdout=subprocess.PIPE) as launcher:
        try:
            reports = sorted((json.loads(launcher.stdout.readline()) for _ in range(2)), key=lambda report: report[1])
            pids = [report[0] for report in reports]
            port = reports[0][2]
            expected = [[[f"--local_rank={rank}", *words], port, "127.0.0.1", "2"] for rank in range(2)]
            assert [report[1:] for report in reports] == expected
            if sys.platform == "linux":
                rows = [row.split() for path in Path("/proc/net").glob("tcp*") for row in path.read_text().splitlines()]
                listening = {row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{int(port):04X}")}
                assert listening == {f"0100007F:{int(port):04X}"}
        finally:
            launcher.send_signal(ending)
        assert launcher.wait(60) == 128 + ending
    assert_ended(pids, seconds=0)


@pytest.fixture
def ssh(tmp_path, monkeypatch):
    """Put an `ssh` on the path that runs its command on this machine."""
    (path := tmp_path / "ssh").write_text('#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done\nexec sh -c "$3"\n')
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def test_a_name_that_only_ssh_knows_may_be_this_machine(ssh, monkeypatch):
    monkeypatch.setattr("stagewise.cli.launch.reach.address_towards", lambda _: None)
    assert Ssh(None, None, 5).real_name("me@alias") == "localhost"
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    assert Ssh(None, None, 5).real_name("me@alias") == "alias"


def test_a_first_host_that_cannot_be_found_is_not_waited_for(monkeypatch, capsys):
    monkeypatch.setattr(torchrun, "address_towards", lambda _: None)
    monkeypatch.setattr("torch.distributed.run.run", lambda _: None)
    assert torchrun.run(Orders(["s.py"], [], False, ["a", "b"], 1, 1, "a", None, None, 60)) == 1
    assert "no way to a. Give its address with --master-addr" in capsys.readouterr().err


def test_a_host_that_has_finished_does_not_delay_the_end(ssh, tmp_path):
    if sys.platform != "linux":
        pytest.skip("needs Linux's /proc")
    source = """
        import os, sys, time
        if os.environ["RANK"] == "1":
            time.sleep(2)
            print(time.time())
            sys.exit(-1)
    """
    (tmp_path / "hosts").write_text("localhost slots=1\n127.0.0.1 slots=1\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = ["-H", tmp_path / "hosts", f"--master-port={probe.getsockname()[1]}"]
    line = [sys.executable, "-m", "stagewise", "launch", *flags, write(tmp_path, source)]
    done = subprocess.run(line, env=environment(), capture_output=True, text=True, timeout=150)
    assert time.time() - float(done.stdout.split()[-1]) < GRACE / 2
    assert done.returncode == 255 and "127.0.0.1 failed with status 255" in done.stderr
