"""The three ways to switch a program to an adapter.

`install()` changes the whole process, so each test that needs it starts a process of its own.
"""

import importlib.util
import os
import subprocess
import sys

import pytest
from processes import environment, python, write

from stagewise.compat import deepspeed

# An adapter that needs no torch, so that these processes start quickly.
LIGHT = """
import sys, types
from stagewise.compat.paths import mirror
light = sys.modules["stagewise.compat.pippy"] = types.ModuleType("stagewise.compat.pippy")
light.__path__ = []
mirror(light.__name__, {"a.b": {"ANSWER": 42}}, native="Go native.")
"""
WHO = "import pippy, sys; print(getattr(pippy, '__name__'), getattr(sys, 'customized', 0))"


@pytest.fixture
def site(tmp_path):
    """Return a PYTHONPATH that has a mock of the original PiPPy, and a user's sitecustomize."""
    (tmp_path / "site/pippy").mkdir(parents=True)
    (tmp_path / "site/pippy/__init__.py").write_text("")
    (tmp_path / "site/pippy/other.py").write_text("")
    (tmp_path / "site/sitecustomize.py").write_text(LIGHT + "sys.customized = getattr(sys, 'customized', 0) + 1")
    return os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))


def test_the_originals_paths_work_below_the_adapter():
    from stagewise.compat.deepspeed.runtime.pipe.module import PipelineModule

    assert PipelineModule is deepspeed.pipe.PipelineModule is deepspeed.PipelineModule
    assert "deepspeed" not in sys.modules or sys.modules["deepspeed"] is not deepspeed


@pytest.mark.parametrize(
    ("code", "error", "name"),
    [
        ("import stagewise.compat.deepspeed.moe.layer", ImportError, "deepspeed.moe"),
        ("from stagewise.compat.deepspeed import linear", ImportError, "deepspeed.linear"),
        ("from stagewise.compat.deepspeed.ops.adam import ZenFlow", ImportError, "deepspeed.ops.adam.ZenFlow"),
        ("import stagewise.compat.deepspeed.checkpoint.utils", ImportError, "deepspeed.checkpoint"),
        ("deepspeed.init_inference", AttributeError, "deepspeed.init_inference"),
        ("deepspeed.runtime.zero", AttributeError, "deepspeed.runtime.zero"),
    ],
)
def test_what_is_not_covered_says_so(code, error, name):
    with pytest.raises(error, match=rf"^{name} is not covered.*stagewise\.Pipeline"):
        exec(code)


def test_a_module_s_import_does_not_replace_the_class_of_its_name():
    code = "import pippy.PipelineStage; from pippy import PipelineStage; print(type(PipelineStage).__name__)"
    assert python("-c", f"import stagewise.compat; stagewise.compat.install(); {code}") in ("type\n", "function\n")


def test_nothing_is_shadowed_until_install(site):
    assert python("-c", f"import stagewise.compat; {WHO}", PYTHONPATH=site) == "pippy 1\n"


def test_install_reaches_child_processes_and_hides_the_original(tmp_path, site):
    script = f"""
        import importlib.util, multiprocessing, os, subprocess, sys

        def child():
            exec({WHO!r})

        if __name__ == "__main__":
            import stagewise.compat
            stagewise.compat.install()
            path = os.environ["PYTHONPATH"]
            stagewise.compat.install()
            assert os.environ["PYTHONPATH"] == path
            import pippy.a.b, stagewise.compat.pippy.a.b as same
            assert pippy.a.b is same is sys.modules["pippy.a.b"] and same.ANSWER == 42
            assert importlib.util.find_spec("deepspeed") and "torch" not in sys.modules
            try:
                import pippy.other
            except ImportError as error:
                print(error, flush=True)
            for method in ("spawn", "forkserver"):
                process = multiprocessing.get_context(method).Process(target=child)
                process.start()
                process.join()
            subprocess.run([sys.executable, "-c", {WHO!r}])
    """
    refusal, *children = python(write(tmp_path, script), PYTHONPATH=site).splitlines()
    assert refusal == "pippy.other is not covered by Stagewise's adapter for pippy. Go native."
    assert children == ["stagewise.compat.pippy 1"] * 3


def test_install_after_the_original_was_imported(site):
    output = python("-c", f"import pippy, stagewise.compat; stagewise.compat.install(); {WHO}", PYTHONPATH=site)
    assert "Call install() first" in output and output.endswith("stagewise.compat.pippy 1\n")


def test_running_a_script_or_a_module(tmp_path, site):
    (tmp_path / "beside.py").write_text("")
    script = write(tmp_path, f"import beside; {WHO}; print(__name__, sys.argv[1:])")
    expected = "stagewise.compat.pippy 1\n__main__ ['--local_rank=1', '-m', 'a b']\n"
    command = ["-m", "stagewise.compat", "--local_rank=1"]
    assert python(*command, script, "-m", "a b", PYTHONPATH=site) == expected
    assert python(*command, "-m", "script", "-m", "a b", PYTHONPATH=site, cwd=tmp_path) == expected


@pytest.mark.parametrize(("words", "text"), [([], "usage:"), (["absent.py"], "There is no file 'absent.py'")])
def test_running_nothing(words, text):
    command = [sys.executable, "-m", "stagewise.compat", *words]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and text in done.stderr and "Traceback" not in done.stderr


def test_libraries_that_probe_for_deepspeed(tmp_path):
    """Such libraries import from `deepspeed` if its distribution is installed."""
    if not importlib.util.find_spec("accelerate"):
        pytest.skip("needs accelerate")
    (tmp_path / "deepspeed-0.20.3.dist-info").mkdir()
    (tmp_path / "deepspeed-0.20.3.dist-info/METADATA").write_text("Name: deepspeed\nVersion: 0.20.3\n")
    script = """
        import accelerate.utils, torch.distributed.pipelining, transformers.integrations.deepspeed as probe
        assert probe.is_deepspeed_available() and not probe.is_deepspeed_zero3_enabled()
        model = torch.nn.ReLU()
        assert accelerate.utils.extract_model_from_parallel(model) is model
        assert torch.distributed.pipelining.__name__ == "torch.distributed.pipelining"
    """
    python("-m", "stagewise.compat", write(tmp_path, script))
