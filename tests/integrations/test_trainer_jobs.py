"""transformers' and TRL's trainers on a pipeline whose workers are the processes of a job."""

import json
import sys

import pytest
import torch
import trainers
from processes import free_port, job, run, write
from trainers import KINDS, assert_same_outcome, outcome, trainer_for

SAVING = {"save_strategy": "steps", "save_steps": 2}
pytestmark = pytest.mark.timeout(600)


def run_all(folder, processes, name, options, **settings):
    runs = [{"name": f"{name}-{kind}", "kind": kind, "options": options} | SAVING | settings for kind in KINDS]
    for one in runs:
        one["resume"] = one.get("resume", "").format(one["kind"]) or None
    return job(trainers.__file__, processes, folder, *map(json.dumps, runs), timeout=500)


def saved(folder, name, process=0):
    return torch.load(folder / f"{name}-{process}.pt")


def test_two_replicas_are_ddp_and_resume_on_other_ranks(tmp_path):
    run_all(tmp_path, 2, "ddp", None)
    output = run_all(tmp_path, 4, "piped", {"replicas": 2})
    assert output.count("'train_loss'") == len(KINDS)  # only one process logs
    run_all(tmp_path, 2, "ddp-resumed", None, resume=str(tmp_path / "ddp-{}" / "checkpoint-2"))
    sharded = {"replicas": 2, "shard": "optimizer"}
    run_all(tmp_path, 2, "piped-resumed", sharded, resume=str(tmp_path / "piped-{}" / "checkpoint-2"))
    for kind in KINDS:
        for process in range(4):
            assert_same_outcome(saved(tmp_path, f"piped-{kind}", process), saved(tmp_path, f"ddp-{kind}", process % 2))
        assert_same_outcome(saved(tmp_path, f"piped-resumed-{kind}"), saved(tmp_path, f"ddp-resumed-{kind}"))


@pytest.mark.parametrize("launcher", ["accelerate", "stagewise"])
def test_a_launchers_processes_are_one_replica(launcher, tmp_path):
    (tmp_path / "config.json").write_text('{"compute_environment": "LOCAL_MACHINE", "distributed_type": "NO"}')
    commands = {
        # accelerate's own launcher for CPUs needs MPI. The one for GPUs starts torchrun, with or without them.
        "accelerate": [
            *("accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, "--config_file", "config.json"),
            *("--main_process_ip", "127.0.0.1", "--main_process_port", free_port()),
        ],
        "stagewise": ["stagewise", "launch", "--num-gpus", 2],
    }
    arguments = {"name": "piped", "kind": "grpo", "options": {}, "by_name": True}
    run([sys.executable, "-m", *commands[launcher], trainers.__file__, tmp_path, json.dumps(arguments)], 400, tmp_path)
    assert_same_outcome(saved(tmp_path, "piped"), outcome(trainer_for("grpo", tmp_path, by_name=True)))


def test_what_one_process_cannot_do_alone_is_refused(tmp_path):
    source = """
        import sys, pytest, torch, transformers, stagewise as sw, torch.distributed as dist
        from trainers import llama, trainer_for

        class Reading(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, model, **_):
                assert dist.get_world_size() == args.world_size == 2
                with pytest.raises(sw.ConfigError, match="gather_weights"):
                    model.lm_head.weight.norm()
                model.gather_weights()
                assert not torch.equal(model.lm_head.weight, llama().lm_head.weight)

        class Reducing(transformers.Trainer):
            def compute_loss(self, model, inputs, **_):
                dist.all_reduce(count := inputs["labels"].sum())
                return model(**inputs).loss / count

        options = {"replicas": 2}
        trainer_for("language", sys.argv[1], options, inputs={"callbacks": [Reading()]}, warmup_steps=0).train()
        assert dist.get_world_size() == 4
        with pytest.raises(sw.ConfigError, match="accelerator.gather"):
            trainer_for("language", sys.argv[1], options, cls=Reducing).train()
    """
    job(write(tmp_path, source), 4, tmp_path, timeout=400)
