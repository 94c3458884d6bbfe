"""Ray holds a connection for the whole process, so each test that needs a cluster runs a script."""

import signal
import socket
import subprocess
import sys

import pytest
import torch
from oracle import mlp, pipeline
from processes import assert_ended, environment, run
from ray_scripts import needs_ray, on_linux

import stagewise as sw
from stagewise.launch.ray.placement import Place, device_at, in_order


@needs_ray
@on_linux
def test_on_a_cluster_of_its_own(ray_script, tmp_path):
    source = """
        class Chatty(nn.Linear):
            def forward(self, x):
                if len(x) == 7:
                    print("seven rows")
                    warnings.warn("few rows", FutureWarning)
                return super().forward(x)

        layers, data = [dense(), Chatty(6, 6), dense()], [rows() for _ in range(4)]
        model = plain(layers)
        pipeline(layers).close()
        assert "ray" not in sys.modules
        with on_ray(layers, optimizer=sgd, microbatches=1, timeout=8) as pipe:
            assert pipe.transport == "shared memory" and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
            with pytest.warns(FutureWarning, match="few rows"):
                pipe.forward_backward(x[:7], target=y[:7])
            large = torch.randn(6, 5000).T  # goes through the object store
            torch.testing.assert_close(pipe(large), model(large))
            with pytest.raises(sw.RankError, match="ZeroDivisionError"):
                pipe.on_ranks(lambda *_: 1 / 0)
            pipe.zero_grad()

            processes = descendants()
            listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
            assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
            assert not [p for p in processes if any(word.endswith("dashboard.py") for word in p.cmdline())]

            with on_ray(layers, ranks=1) as other:
                first = pids(pipe)
                def kill(report):
                    if report.step == 3 and is_running(first[1]):
                        os.kill(first[1], signal.SIGKILL)

                with pytest.warns(UserWarning, match="Rank 1 has gone.*Starting again"):
                    assert pipe.fit(data, checkpoints="run", save_every=2, on_step=kill).restarts == 1
                assert_ended(first)
                optimizer = sgd(model.parameters())
                for inputs, target in data:
                    F.mse_loss(model(inputs), target).backward()
                    optimizer.step(), optimizer.zero_grad()
                assert_same(pipe.state_dict(), model.state_dict())

                os.kill((second := pids(pipe))[0], signal.SIGSTOP)
                with pytest.raises(sw.RankError, match="Rank 0 has been silent"):
                    pipe.train_step(x, target=y)
                assert_ended(second)
                processes = descendants()
                assert pids(other)  # the cluster is still needed
            assert_ended([process.pid for process in processes], seconds=0)
        assert not sys.modules["ray"].is_initialized()
    """
    assert run(ray_script(source), cwd=tmp_path).count("seven rows") == 1


@needs_ray
def test_on_the_users_cluster(ray_script):
    source = """
        os.environ |= {"RAY_OVERRIDE_RESOURCES": '{"CPU": 4, "GPU": 3}', "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        import ray
        from stagewise.launch.ray.launch import device_count
        from stagewise.launch.ray.cluster import local_cluster

        with local_cluster() as (address, _):
            os.environ["RAY_ADDRESS"] = address
            assert (device_count("auto"), device_count("cpu"), ray.is_initialized()) == (3, 0, False)
            os.mkdir(folder := Path.home() / "mine")
            (folder / "this.py").write_text("whose = 'mine'")
            sys.path.insert(0, str(folder))  # it hides a module that the cluster has
            ray.init()
            model = plain(mlp())
            with pytest.raises(sw.ConfigError, match="5 workers need 5 CPUs, but the Ray cluster has 4 CPUs"):
                on_ray(model, ranks=5)
            with pytest.raises(sw.ConfigError, match="need 4 CPUs and 4 GPUs.* has 4 CPUs and 3 GPUs"):
                on_ray(model, ranks=4, device="auto")

            os.environ["STAGEWISE_TRANSPORT"] = "gloo"
            with on_ray(model, replicas=2) as pipe:
                assert pipe.transport == "gloo"
                assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
                (secret,) = set(pipe.on_ranks(lambda *_: os.environ["STAGEWISE_SECRET"]))
                assert len(secret) == 64
                assert set(pipe.on_ranks(lambda *_: __import__("this").whose)) == {"mine"}
                with pytest.raises(sw.ConfigError, match="need 2 CPUs.* has 4 CPUs, with 0 CPUs free"):
                    on_ray(model, timeout=1)

                os.kill((workers := pids(pipe))[2], signal.SIGKILL)
                with pytest.raises(sw.RankError, match="Rank 2 has gone: its Ray actor") as caught:
                    pipe.forward_backward(x, target=y)
                assert caught.value.rank == 2
                assert_ended(workers)
                with pytest.raises(sw.RankError, match="earlier call"):
                    pipe.state_dict()
            assert ray.is_initialized() and ray.util.placement_group([{"CPU": 4}]).wait(30)
            ray.shutdown()
    """
    run(ray_script(source))


@needs_ray
def test_ctrl_c_leaves_the_actors_alive(ray_script, tmp_path):
    source = """
        from interruptions import survive_each_call
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        survive_each_call(sys.argv[1], "ray", whole_group=True)
    """
    run([*ray_script(source), tmp_path])


@needs_ray
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_busy_cluster_ends_with_the_script(ray_script, sent):
    source = """
        pipe = on_ray(mlp(), ranks=1)
        print(*(process.pid for process in descendants()), flush=True)
        pipe.on_ranks(lambda *_: (print("busy"), time.sleep(100)))
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(ray_script(source), env=environment(), text=True, **pipes) as parent:
        try:
            processes = list(map(int, parent.stdout.readline().split()))
            assert len(processes) >= 4 and parent.stdout.readline() == "busy\n"
            parent.send_signal(sent)
            assert sent == signal.SIGKILL or any("second Ctrl-C" in line for line in parent.stderr)
        finally:
            parent.send_signal(sent)
        assert_ended([parent.pid, *processes])


def test_consecutive_workers_share_a_node_and_see_its_gpus():
    places = [Place("a", "1"), Place("b", "10"), Place("b", None), Place("b", "2"), Place("a", "0"), Place("b", "3")]
    order = in_order(places, ["cuda"] * 5 + ["cpu"])
    assert order == [3, 5, 1, 4, 0, 2]
    places = [places[index] for index in order]
    assert [device_at(place, places) for place in places[2:]] == [
        (torch.device("cuda:2"), {"CUDA_VISIBLE_DEVICES": "2,3,10"}),
        (torch.device("cuda:0"), {"CUDA_VISIBLE_DEVICES": "0,1"}),
        (torch.device("cuda:1"), {"CUDA_VISIBLE_DEVICES": "0,1"}),
        (torch.device("cpu"), {}),
    ]


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(sw.ConfigError, match=r"stagewise\[ray\]"):
        pipeline(mlp(), launch="ray")


@needs_ray
def test_mistakes(monkeypatch):
    for options, message in [
        ({"device": "cuda:1"}, "Ray chooses"),
        ({"device": "cdua"}, "Did you mean 'cuda'"),
        ({"device": ["cpu"] * 3}, "lists 3 devices"),
        ({"copy": False}, "copy=False"),
    ]:
        with pytest.raises(sw.ConfigError, match=message):
            pipeline(mlp(), launch="ray", **options)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        closed = "{}:{}".format(*deaf.getsockname())
        for address, message in [(closed, "leads to no cluster"), (f"ray://{closed}", "Ray Client")]:
            monkeypatch.setenv("RAY_ADDRESS", address)
            with pytest.raises(sw.ConfigError, match=message):
                pipeline(mlp(), launch="ray")
