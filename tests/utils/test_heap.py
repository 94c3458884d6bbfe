"""A process that keeps its memory does not pay for the same pages twice."""

import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource
from stagewise.utils import heap

heap.keep_memory()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**20 for _ in range(64)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these settings")
@pytest.mark.parametrize(("variables", "keeps"), [({}, True), ({"MALLOC_MMAP_THRESHOLD_": "65536"}, False)])
def test_freed_memory_is_kept_unless_the_user_says_otherwise(variables, keeps):
    command = [sys.executable, "-c", SCRIPT]
    faults = int(subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=120).stdout)
    assert (faults < 100) == keeps
