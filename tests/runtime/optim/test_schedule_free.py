"""Optimizers with `train()` and `eval()` are switched as a plain loop would switch them."""

import copy

import pytest
import torch
import transformers as hf
from cases import token_loss, tokens
from grids import llama
from loops import SLICED, Loop, batch, on_grids, tied_model
from oracle import assert_same, mlp, pipeline, rows, sgd

import stagewise as sw

schedulefree = pytest.importorskip("schedulefree")


def free(parameters):
    return schedulefree.AdamWScheduleFree(parameters, lr=0.05, eps=1e-3)


class Switching(Loop):
    def switch(self, mode):
        for optimizer in self.optimizers:
            getattr(optimizer, mode, lambda: None)()

    def step(self, x, y):
        self.switch("train")
        super().step(x, y)

    def assert_same_weights(self, pipe):
        self.switch("eval")
        super().assert_same_weights(pipe)


def trains_evaluates_and_resumes(grid, folder, optimizer=free):
    loop, (x, y) = Switching(optimizer=optimizer), batch()
    with loop.pipeline(**grid) as pipe:
        loop.train_with(pipe)
        loop.switch("eval")
        assert pipe.eval_step(x, target=y) == pytest.approx(token_loss(loop.model(x), y).item(), rel=1e-9)
        for model in (loop.original, loop.model):  # the tied weight is still switched
            model[0].requires_grad_(False)
        loop.train_with(pipe, 1)
        loop.switch("eval")
        assert_same({"output": pipe(x)}, {"output": loop.model(x)})
        loop.train_with(pipe, 1)
        pipe.save(folder)
    with loop.pipeline(ranks=3) as pipe:
        pipe.load(folder, model_only=True)
        loop.assert_same_weights(pipe)
        pipe.load(folder)
        loop.train_with(pipe)
        loop.assert_same_weights(pipe)


@on_grids
def test_on_each_grid_and_resumed_under_another(grid, tmp_path):
    trains_evaluates_and_resumes(grid, tmp_path)


def test_beside_another_optimizer_with_tensor_parallelism(tmp_path):
    trains_evaluates_and_resumes(SLICED, tmp_path, lambda p: [sgd(p[4:]), schedulefree.SGDScheduleFree(p[:4], lr=0.1)])


def test_in_processes(tmp_path):
    trains_evaluates_and_resumes({"launch": "local"}, tmp_path)


def test_steps_in_parts_with_the_settings_of_an_idle_copy():
    loop, idle, (x, y) = Switching(optimizer=free), free(tied_model().parameters()), batch()
    settings = {key: value for key, value in idle.param_groups[0].items() if key != "params"}
    with loop.pipeline() as pipe:
        for new in (settings, {"train_mode": True}, {"train_mode": False}):
            pipe.forward_backward(x, target=y)
            loop.assert_same_weights(pipe)
            pipe.optimizer_step(settings=[new])
            loop.step(x, y)
            loop.assert_same_weights(pipe)
        paused = pipe.forward(x)
        token_loss(paused.output, y).backward()
        paused.backward()
        pipe.optimizer_step()
        loop.step(x, y)
        loop.assert_same_weights(pipe)
        paused = pipe.forward(x)
        pipe(x)
        with pytest.raises(sw.ConfigError, match=r"eval\(\)"):
            paused.backward()


def test_loading_profiling_on_ranks_and_the_average_keep_the_mode_straight():
    loop, (x, y) = Switching(optimizer=free), batch()
    with loop.pipeline(ema=0.5) as pipe:
        loop.train_with(pipe)
        with pipe.averaged():
            pipe(x)
        loop.train_with(pipe, 1)
        pipe.on_ranks(lambda _, optimizer: optimizer.eval())
        loop.train_with(pipe, 1)
        loop.switch("eval")
        pipe.load_state_dict(loop.model.state_dict())
        pipe.profile(x, target=y)
        loop.train_with(pipe, 1)
        loop.assert_same_weights(pipe)


def test_an_asynchronous_schedule_drains_before_the_switch():
    layers, (x, y), outputs = mlp(4), rows(), []
    for by_hand in (False, True):
        with pipeline(layers, "pipedream", optimizer=free) as pipe:
            for _ in range(2):
                pipe.train_step(x, target=y)
                if by_hand:
                    pipe.on_ranks(lambda _, optimizer: optimizer.eval())
                output = pipe(x)
            outputs.append({"output": output})
    assert_same(*outputs, exact=True)


def test_run_generate_and_save_pretrained(tmp_path):
    def step(model, ids, _):
        output = model(input_ids=ids, labels=ids)
        return output.loss, output.logits

    def train():
        """Leave the pipeline in train mode, and the plain model in eval mode."""
        optimizer.train()
        for _ in range(2):
            pipe.run(step, [ids])
            pipe.optimizer_step()
            step(model, ids, None)[0].backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.eval()

    def factory(parameters):
        return schedulefree.SGDScheduleFree(parameters, lr=0.3, momentum=0.3)

    model, ids, options = llama(num_hidden_layers=2), tokens(4, 5), {"max_new_tokens": 2, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    optimizer = factory(model.parameters())
    with pipeline(copy.deepcopy(model), loss_fn=None, optimizer=factory) as pipe:
        train()
        torch.testing.assert_close(pipe.run(step, [ids], backward=False).values[0], model(ids).logits)
        train()
        torch.testing.assert_close(pipe.generate(ids, **options).logits, model.generate(ids, **options).logits)
        train()
        pipe.save_pretrained(tmp_path)
        torch.testing.assert_close(hf.LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())
