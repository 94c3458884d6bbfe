"""Master weights in plain PyTorch: the optimizer steps a float32 copy, which is then copied into the 16-bit model."""

import copy

import torch
from oracle import assert_same, pipeline, plain


def masters_of(pipe):
    """Return the masters by name. Under tensor parallelism they would be slices."""

    def own(modules, _):
        return {name: p.detach().cpu().clone() for name, p in modules.named_parameters() if p.dtype == torch.float32}

    return {name: master for share in pipe.on_ranks(own, masters=True) for name, master in share.items()}


def squared_error(output, target):
    return (output.float() - target.float()).square().mean()


class Mastered:
    def __init__(self, model, optimizer, dtype=torch.bfloat16, loss_fn=squared_error):
        self.original, self.dtype, self.loss_fn = plain(model).to(dtype), dtype, loss_fn
        self.model, self.masters = copy.deepcopy(self.original), copy.deepcopy(self.original).float()
        self.factory, built = optimizer, optimizer(list(self.masters.parameters()))
        self.optimizers = built if isinstance(built, list) else [built]

    def pipeline(self, **options):
        precision = "bf16" if self.dtype == torch.bfloat16 else "fp16"
        usual = {"loss_fn": self.loss_fn, "optimizer": self.factory, "precision": precision, "microbatches": 2}
        return pipeline(self.original, **usual | options)

    def backward(self, x, y, microbatches=1, scale=1.0):
        """Add each microbatch's 16-bit gradients to the masters', and return the loss."""
        total = 0.0
        for inputs, target in zip(x.chunk(microbatches), y.chunk(microbatches), strict=True):
            with torch.autocast(x.device.type, self.dtype):
                loss = self.loss_fn(self.model(inputs), target) / microbatches
            (scale * loss).backward()
            total += loss.item()
            for master, weight in zip(self.masters.parameters(), self.model.parameters(), strict=True):
                if weight.grad is not None:
                    gradient, weight.grad = weight.grad.float() / scale, None
                    master.grad = gradient if master.grad is None else master.grad + gradient
        return total

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
        self.masters.zero_grad()
        self.write_back()

    def write_back(self):
        self.model.load_state_dict(self.masters.state_dict())

    def assert_same_weights(self, pipe):
        assert_same(pipe.state_dict(), self.model.state_dict(), exact=True)

    def assert_same_masters(self, masters):
        expected = {name: master.detach() for name, master in self.masters.named_parameters() if master.requires_grad}
        assert_same({name: masters[name] for name in expected}, expected, exact=True)
        assert not any(torch.equal(master, master.to(self.dtype).float()) for master in expected.values())
