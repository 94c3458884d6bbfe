"""The asynchronous schedules' update rules, stated plainly in one process.

A stage is `tanh(x W' + b)`, and its backward is written by hand, so that it can take other weights than its forward.
"""

import torch
import torch.nn.functional as F

OPTIMIZERS = {
    "pipedream": lambda parameters: torch.optim.SGD(parameters, lr=0.3, momentum=0.5),
    "pipedream_2bw": lambda parameters: torch.optim.Adam(parameters, lr=0.05),
    "ampnet": lambda parameters: torch.optim.SGD(parameters, lr=0.3),
    "spectrain": lambda parameters: torch.optim.SGD(parameters, lr=0.3, momentum=0.9, dampening=0.9),
    "xpipe": lambda parameters: torch.optim.AdamW(parameters, lr=0.05),
}


class Rank:
    def __init__(self, name, layer, rank, ranks, every, dtype):
        self.dtype = dtype or layer[0].weight.dtype
        self.name, self.rank, self.ranks, self.every = name, rank, ranks, every
        self.live = [layer[0].weight, layer[0].bias]
        self.optimizer = OPTIMIZERS[name](self.live)
        self.begin(0)

    def begin(self, done):
        """With an empty pipeline, after so many microbatches."""
        self.origin, self.kept, self.predicted = done, {}, {}
        self.history = {done // self.every: self.copy()}

    def copy(self):
        return [parameter.detach().to(self.dtype, copy=True) for parameter in self.live]

    def predict(self, forward):
        r, p, n = self.rank, self.ranks, self.every
        found, lr = [], self.optimizer.param_groups[0]["lr"]
        for w in self.live:
            state = self.optimizer.state.get(w)
            if state and self.name == "spectrain":
                w = w - (r // 2 + p - r - 1 if forward else r // 2) * lr * state["momentum_buffer"]
            elif state:
                ahead = round((n + p - r / 2 - 2) / n) if forward else (n + r // 2 - 1) // n
                w = w - ahead * lr * (state["exp_avg"] / 0.1) / (state["exp_avg_sq"] / (1 - 0.999) + 1e-8).sqrt()
            found.append(w.detach().to(self.dtype, copy=True))
        return found

    def weights(self, i, forward):
        if self.name == "pipedream_2bw":
            return self.history[max(i // self.every - 1, self.origin // self.every)]
        if self.name == "pipedream" and not forward:
            return self.kept[i][2]
        if self.name == "spectrain" or (self.name == "xpipe" and (i % self.every == 0 or i == self.origin)):
            self.predicted[forward] = self.predict(forward)
        return self.predicted.get(forward) or self.copy()

    def forward(self, i, x):
        weights = self.weights(i, True)
        self.kept[i] = x, torch.tanh(F.linear(x, *weights)), weights
        return self.kept[i][1]

    def backward(self, i, gradient):
        (x, y, _), (weight, _) = self.kept[i], self.weights(i, False)
        inner = torch.ops.aten.tanh_backward(gradient, y)
        for parameter, term in zip(self.live, (inner.T @ x, inner.sum(0)), strict=True):
            parameter.grad = term.to(parameter.dtype) / self.every + (0 if parameter.grad is None else parameter.grad)
        if (i + 1) % self.every == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.history[(i + 1) // self.every] = self.copy()
        return inner @ weight


class Plain:
    """Rank r of p runs p - 1 - r forwards ahead of its backwards. With a `dtype`, the layers are the masters."""

    def __init__(self, name, layers, every, dtype=None):
        self.ranks = [Rank(name, layer, rank, len(layers), every, dtype) for rank, layer in enumerate(layers)]
        self.fed, self.gradients = 0, {}

    def feed(self, x, target):
        """The microbatch's loss."""
        for rank in self.ranks:
            x = rank.forward(self.fed, x)
        self.gradients[len(self.ranks), self.fed] = 2 * (x - target) / x.numel()
        self.fed += 1
        self.backwards(self.fed - 1)
        return F.mse_loss(x, target).item()

    def backwards(self, slot):
        for rank in self.ranks:
            if rank.origin <= (i := slot - (rank.ranks - 1 - rank.rank)) < self.fed:
                self.gradients[rank.rank, i] = rank.backward(i, self.gradients[rank.rank + 1, i])

    def drain(self):
        for slot in range(self.fed, self.fed + len(self.ranks)):
            self.backwards(slot)
        for rank in self.ranks:
            rank.begin(self.fed)
