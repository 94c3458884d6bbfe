"""What users do with GPUs: each launch, checkpoints, the command, and going on after a fault."""

import functools
import os
import signal

import language_models
import pytest
import simulated_cuda
import torch
import torch.nn.functional as F
from commands import continued, lines_of, loss_on, metrics, run_here, save_model
from grids import adam, assert_near
from language_models import assert_matches_unsplit, batch, on_gpus
from oracle import mlp, pipeline, rows, sgd
from processes import assert_ended, run, torchrun, write
from ray_scripts import needs_ray

import stagewise as sw
from stagewise.utils import accelerator

pytestmark = pytest.mark.timeout(400)


def transport_between_two_ranks():
    return "nccl" if torch.cuda.device_count() > 1 else "shared memory"


def test_local_workers_train_and_generate():
    model, prompts = language_models.build("qwen2"), batch(2, 4, padded=0)
    settings = {"attention_mask": prompts["attention_mask"], "max_new_tokens": 4, "do_sample": False}
    with on_gpus(model, launch="local", cuda_graphs=True) as pipe:
        assert pipe.transport == transport_between_two_ranks()
        for _ in range(3):
            assert_matches_unsplit(pipe, model, batch())
        assert not pipe.plan.remarks
        tokens = pipe.generate(prompts["input_ids"], **settings)
    assert torch.equal(tokens, model.eval().generate(prompts["input_ids"], **settings))


def test_torchrun_takes_the_gpus_by_default(tmp_path):
    source = """
        import torch, stagewise as sw, language_models
        torch.manual_seed(0)
        model = language_models.build("llama")
        with sw.Pipeline(model, timeout=60) as pipe:
            language_models.assert_matches_unsplit(pipe, model, language_models.batch())
            devices = pipe.on_ranks(lambda modules, _: next(modules.parameters()).device.type)
            print(f"ran on {devices[0]} over {pipe.transport}", flush=True)
        """
    output = torchrun(write(tmp_path, source), 2, NCCL_SOCKET_IFNAME="lo")
    assert output.count(f"ran on cuda over {transport_between_two_ranks()}") == 2


@needs_ray
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="Ray gives each worker a GPU of its own")
def test_ray(ray_script):
    source = """
        model = plain(layers := mlp())
        with on_ray(layers, device="cuda", cuda_graphs=True) as pipe:
            assert pipe.transport == "nccl"
            for _ in range(3):
                assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
            assert not pipe.plan.remarks
        """
    run(ray_script(source))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("then", [{"ranks": 3}, {"device": "cpu"}, {"replicas": 2, "shard": "parameters"}], ids=str)
def test_a_checkpoint_goes_on_in_another_layout(tmp_path, background, then):
    model, batches = language_models.build("llama", tie_word_embeddings=True), [batch() for _ in range(5)]
    with on_gpus(model, optimizer=adam, cuda_graphs=True) as pipe:
        for arguments in batches[:3]:
            pipe.train_step(**arguments)
        pipe.save(tmp_path, background=background)
        expected = [pipe.train_step(**arguments).loss for arguments in batches[3:]]
        weights = pipe.state_dict()
    with on_gpus(model, "1f1b", optimizer=adam, **then) as pipe:
        pipe.load(tmp_path)
        assert [pipe.train_step(**arguments).loss for arguments in batches[3:]] == pytest.approx(expected, rel=1e-5)
        assert_near(pipe.state_dict(), weights, 1e-4)


@pytest.mark.parametrize("flags", [[], ["--lora"]], ids=["whole", "lora"])
def test_the_command_trains_and_generates(capsys, tmp_path, flags):
    torch.set_default_dtype(torch.float32)
    stagewise, text = functools.partial(run_here, capsys), "Every zorp sings at dawn."
    model, data, output = save_model(tmp_path / "model"), tmp_path / "data.jsonl", tmp_path / "out"
    data.write_text(lines_of([{"text": text}] * 4))
    outcome = stagewise("train", model, data, "--output", output, "--steps", 8, "--lr", 0.01, "--ranks", 2, *flags)
    assert outcome.status == 0 and "bf16" in outcome.out, outcome.err
    losses = [row["loss"] for row in metrics(output)]
    assert losses[-1] < losses[0] and loss_on(output, text) < loss_on(model, text)
    outcome = stagewise("generate", output, "Every z", "--max-new-tokens", 3)
    assert outcome.out == f"{continued(output, 'Every z', 3)}\n", outcome.err


def test_a_killed_local_worker_is_named_and_the_others_end():
    x, y = rows()
    with pipeline(mlp(), launch="local", device="cuda", optimizer=sgd) as pipe:
        pipe.train_step(x, target=y)
        pids = pipe.on_ranks(lambda *_: os.getpid())
        os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(sw.RankError) as caught:
            pipe.train_step(x, target=y)
        assert caught.value.rank == 1
    assert_ended(pids)


def test_an_unusable_gpu_ends_the_pipeline(monkeypatch):
    """After a device-side assert every call of CUDA fails, so the step cannot be undone."""
    x, labels = rows()[0], torch.randint(6, (8,))
    with pipeline(mlp(), device="cuda", loss_fn=F.cross_entropy) as pipe:
        pipe.forward_backward(x, target=labels)
        monkeypatch.setattr(accelerator, "fault", lambda device: "CUDA error: device-side assert triggered")
        with pytest.raises(sw.RankError, match=r"cannot use cuda:\d any more(.|\n)*CUDA_LAUNCH_BLOCKING"):
            pipe.forward_backward(x[:, :5], target=labels)
        with pytest.raises(sw.RankError, match="ended in an earlier call"):
            pipe.forward_backward(x, target=labels)


@pytest.mark.skipif(simulated_cuda.is_active(), reason="the simulated device raises at once, as the CPU does")
def test_a_real_device_side_assert():
    x, labels = rows()[0], torch.randint(6, (8,))
    with pipeline(mlp(), launch="local", device="cuda", loss_fn=F.cross_entropy) as pipe:
        pipe.forward_backward(x, target=labels)
        with pytest.raises(sw.RankError, match="device-side assert triggered") as caught:
            pipe.forward_backward(x, target=labels + 6)
        assert caught.value.rank == 1
        with pytest.raises(sw.RankError, match="ended in an earlier call"):
            pipe.forward_backward(x, target=labels)
