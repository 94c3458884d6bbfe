"""Programs for DeepSpeed's API, in real processes."""

import json
import re
import zipfile

from deepspeed_records import ORIGINAL, REFUSED, assert_same_record
from processes import TESTS, forked, job, python, write

PROGRAMS = TESTS / "programs"


def assert_all_passed(program, output):
    assert re.findall(r"passed (\w+)", output) == re.findall(r"^def (check_\w+)", program.read_text(), re.MULTILINE)


def test_the_engine(tmp_path):
    program = PROGRAMS / "deepspeed_checks.py"
    zipfile.ZipFile(TESTS / "data/deepspeed-0.20.3.zip").extractall(tmp_path / "original")
    assert_all_passed(program, job("-m", 4, "stagewise.compat", program, tmp_path))


def test_each_override_takes_effect_or_is_refused(tmp_path):
    program = PROGRAMS / "deepspeed_overrides.py"
    assert_all_passed(program, job("-m", 1, "stagewise.compat", program, tmp_path, cwd=tmp_path))


def test_the_habits_of_real_projects_give_the_originals_results(tmp_path):
    job("-m", 4, "stagewise.compat", PROGRAMS / "deepspeed_habits.py", tmp_path / "record.json")
    record = json.loads((tmp_path / "record.json").read_text())
    for habit, message in REFUSED.items():
        assert all(re.search(message, result["refused"]) for result in record.pop(habit))
    assert_same_record(record, {habit: results for habit, results in ORIGINAL.items() if habit not in REFUSED})


def test_lora_training_in_the_manner_of_diffusion_pipe():
    assert job("-m", 4, "stagewise.compat", PROGRAMS / "deepspeed_diffusion.py").count("LoRA weights match") == 4


def test_alexnet_with_a_configuration_file_and_a_hostfile(tmp_path):
    config = """\ufeff{
        // Two stages, and so one replica.
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "betas": [0.9, 0.99], "weight_decay": 0.05,},},
        "gradient_clipping": 0.1,
        "steps_per_print": 2,
        "wall_clock_breakdown": false,
    }"""
    (tmp_path / "config.json").write_text(config, encoding="utf-8", newline="\r\n")
    (tmp_path / "hostfile").write_text("# this machine\nlocalhost slots=2\n")
    launch = ["-m", "stagewise", "launch", "--hostfile=hostfile", "--local_rank", "--module", "stagewise.compat"]
    arguments = ["--deepspeed", "--deepspeed_config", "config.json", "--steps=4"]
    output = python(*launch, PROGRAMS / "deepspeed_alexnet.py", *arguments, cwd=tmp_path)
    assert all(f"stage {stage} of [0, 15, 20] matches after 4 steps" in output for stage in (0, 1))
    assert re.findall(r"steps: (\d) loss: ", output) == ["2", "4"]


def test_a_program_that_no_launcher_started(tmp_path):
    config = {"train_batch_size": 2, "optimizer": {"type": "Lamb", "params": {"lr": 0.3}}, "bf16": {"enabled": True}}
    script = f"""
        import torch
        from stagewise.compat import deepspeed
        deepspeed.init_distributed("nccl")
        torch.manual_seed(0)
        layers = [torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)]
        module = deepspeed.PipelineModule(layers, 1, loss_fn=torch.nn.MSELoss())
        engine = deepspeed.initialize(model=module, config={config})[0]
        data = deepspeed.RepeatingLoader([(torch.eye(2), torch.ones(2, 2, dtype=torch.bfloat16))])
        losses = [engine.train_batch(data) for _ in range(30)]
        assert losses[-1] < 0.7 * losses[0] and layers[1].num_batches_tracked == 30
        torch.distributed.destroy_process_group()
    """
    assert forked(write(tmp_path, script)) == ""
