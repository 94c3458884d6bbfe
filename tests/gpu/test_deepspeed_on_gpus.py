"""The DeepSpeed adapter's `offload_optimizer`, and its use of a GPU's random numbers."""

from processes import job, write

SCRIPT = """
    import sys, torch
    from stagewise.compat import deepspeed

    def start(device, **more):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(4, 4), lambda x: x if torch.is_grad_enabled() else torch.rand_like(x)]
        module = deepspeed.PipelineModule([*layers, torch.nn.Linear(4, 4)], 1, loss_fn=torch.nn.L1Loss())
        zero = {"stage": 1, "offload_optimizer": {"device": device}}
        config = {"train_batch_size": 2, "optimizer": {"type": "Adam"}, "zero_optimization": zero}
        return deepspeed.initialize(model=module, config=config | more)[0]

    def train(engine):
        for _ in range(3):
            engine.train_batch(data)
        return {moments["exp_avg"].device.type for moments in engine.optimizer.state.values()}

    deepspeed.init_distributed("gloo")
    data = deepspeed.RepeatingLoader([(torch.randn(2, 4), torch.randn(2, 4))])
    for more in ({}, {"bf16": {"enabled": True}}):
        resident, offloaded, resumed = start("none", **more), start("cpu", **more), start("cpu", **more)
        assert (train(resident), train(offloaded)) == ({"cuda"}, {"cpu"})
        offloaded.save_checkpoint(sys.argv[1])
        resumed.load_checkpoint(sys.argv[1])
        assert (train(resident), train(resumed)) == ({"cuda"}, {"cpu"})
        assert all(weight.is_cuda for weight in resumed.module.parameters())
        torch.testing.assert_close(resumed.module.state_dict(), resident.module.state_dict())

    losses = []
    for _ in range(2):
        deepspeed.get_accelerator().manual_seed(1)
        losses += [resident.eval_batch(data).item() for _ in range(2)]
    assert losses[:2] == losses[2:] and losses[0] != losses[1]
    print("finished on", deepspeed.get_accelerator().current_device_name())
"""


def test_an_offloaded_optimizer_and_seeded_evaluation(tmp_path):
    assert "finished on cuda:0" in job(write(tmp_path, SCRIPT), 1, tmp_path / "saved")
