"""`offload=` on CPUs, where it takes the same steps as on a GPU. tests/gpu/test_offloaded.py counts the memory."""

import functools

import language_models
import pytest
from grids import adam
from offload_cases import CASES, LAYOUTS, half_frozen, writes_through_a_raw_pointer
from oracle import check, mlp, pipeline, rows
from quantized_models import loaded, piped, save_base, with_lora

import stagewise as sw


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_inline(name, layout):
    CASES[name](functools.partial(pipeline, **layout))


def test_a_write_through_a_raw_pointer_is_refused_unless_it_is_announced():
    writes_through_a_raw_pointer(pipeline)


def test_in_worker_processes():
    CASES["every_call"](functools.partial(pipeline, launch="local", offload="all"))


@pytest.mark.parametrize("method", ["nf4", "torchao"])
def test_a_quantised_base(tmp_path, method):

    model = with_lora(loaded(save_base(tmp_path), method))
    with piped(model, offload="frozen") as pipe:
        for _ in range(2):
            language_models.assert_matches_unsplit(pipe, model, language_models.batch())


def test_compiled_units():
    CASES["forwards_that_write_to_frozen_weights"](functools.partial(pipeline, offload="frozen", compile=True))


def test_a_saved_plan_keeps_its_offloading():
    plan = sw.Plan.from_json(check(half_frozen(), *rows(), offload="all").to_json())
    assert plan.offload == "all" and '"version": 6' in plan.to_json()
    assert check(half_frozen(), *rows(), "auto", plan=plan).offload == "all"


def test_a_cpu_is_never_offloaded_from_unasked():
    with pipeline(half_frozen(), optimizer=adam, memory_limit=1000) as pipe:
        with pytest.raises(sw.ConfigError, match="No plan fits") as refusal:
            pipe.train_step(rows()[0], target=rows()[1])
        assert "offload" not in str(refusal.value) and pipe.plan.offload == "never"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": "optimiser"}, "optimizer"),
        ({"offload": True}, "offload"),
        ({"offload": "frozen", "cuda_graphs": True}, "does not go with cuda_graphs"),
        ({"offload": "all", "copy": False}, "does not go with copy=False"),
        ({"offload": "all", "replicas": 2, "shard": "parameters"}, "does not go with shard"),
        ({"offload": "optimizer", "schedule": "pipedream"}, "does not go with pipedream"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(sw.ConfigError, match=message):
        pipeline(mlp(), optimizer=adam, **options)
