"""Rules for the source, which keep the code that only a GPU can run small and right."""

import ast
import re
from pathlib import Path

import stagewise

ROOT = Path(stagewise.__file__).parent
# The adapters mirror other libraries' calls for devices, and the doctor must not rely on what it checks.
SOURCES = [file for file in ROOT.rglob("*.py") if not {"compat", "doctor"} & set(file.relative_to(ROOT).parts)]
FACTORIES = {"empty", "empty_strided", "zeros", "ones", "full", "arange", "tensor", "as_tensor", "eye", "linspace"}
FACTORIES |= {"rand", "randn", "randint", "randperm"}


def test_devices_streams_and_events_are_used_in_one_module():
    pattern = re.compile(r"torch\.(cuda|accelerator|Stream|Event)\b|pin_memory")
    users = {str(file.relative_to(ROOT)) for file in SOURCES if pattern.search(file.read_text())}
    assert users == {"utils/accelerator.py", "runtime/cuda_graphs/recorder.py"}


def test_every_new_tensor_names_its_device():
    """Otherwise it would go wherever the script's `torch.set_default_device` says."""
    unnamed = [
        f"{file.relative_to(ROOT)}:{node.lineno}"
        for file in SOURCES
        if "cli" not in file.relative_to(ROOT).parts  # the command is its own script
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).removeprefix("torch.") in FACTORIES
        and ast.unparse(node.func).startswith("torch.")
        and not any(keyword.arg in ("device", None) for keyword in node.keywords)
    ]
    assert not unnamed
