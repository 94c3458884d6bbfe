"""Generation in groups: the plain model's tokens, all ranks at work, finished rows, memory, and failures."""

import logging
import traceback
import weakref

import peft
import pytest
import torch
import transformers as hf
from generating import ENDS, HEADS, SIZES, assert_no_threads_are_left, assert_same_tokens, llama, piped, prompts
from processes import job, write
from tokenizers import Tokenizer, decoders, models
from torch import nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

import stagewise as sw
from stagewise.runtime.generation.relay import Relay
from stagewise.runtime.generation.sizes import rounds_in_lap
from stagewise.runtime.tracking.meter import bytes_in

LONG = 48
"""A length at which the forward of a group of 6 prompts runs in two parts."""
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 3, "num_heads": 2, "initializer_factor": 4.0}
MODELS = {
    "llama": llama,
    "untied": lambda: llama(tie_word_embeddings=False, attn_implementation="eager").float(),
    "window": lambda: hf.MistralForCausalLM(hf.MistralConfig(**SIZES, **HEADS, sliding_window=4)),
    "experts": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, **HEADS, num_local_experts=3)).float(),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, n_head=2, initializer_range=0.5)),
    "mamba": lambda: hf.MambaForCausalLM(hf.MambaConfig(**SIZES, initializer_range=0.5)).float(),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=30, decoder_start_token_id=0, **T5)),
    "lora": lambda: peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)),
}


def is_generating():
    """Neither the plain model counts, nor planning, which would take a record of its forwards for a model's state."""
    return any(frame.f_code is Relay.forward.__code__ for frame, _ in traceback.walk_stack(None))


@pytest.fixture
def forwards(monkeypatch):
    """The rows and tokens of each forward that a pipeline computes of a Llama."""
    shapes, forward = [], LlamaAttention.forward

    def recorded(self, hidden_states, *args, **kwargs):
        if self.layer_idx == 0 and is_generating():
            shapes.append(tuple(hidden_states.shape[:2]))
        return forward(self, hidden_states, *args, **kwargs)

    monkeypatch.setattr(LlamaAttention, "forward", recorded)
    return shapes


def warm(pipe):
    """Let the pipeline probe and plan."""
    pipe.generate(**prompts(2), max_new_tokens=1)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("schedule", "ranks"), [("1f1b", 2), ("zb_v", 3)])
def test_groups_give_the_plain_models_tokens(name, schedule, ranks, caplog):
    model = MODELS[name]().eval()
    inputs = prompts(length=LONG, left=name != "t5") | {"max_new_tokens": 7, "eos_token_id": ENDS}
    with piped(model, schedule, ranks) as pipe, caplog.at_level(logging.INFO, "stagewise"):
        assert_same_tokens(pipe, model, **inputs)
        assert_same_tokens(pipe, model, **inputs, num_beams=2, num_return_sequences=2)
    assert f"run in {2 * ranks - 2} groups" in caplog.text
    assert_no_threads_are_left()


@pytest.mark.parametrize(
    "settings",
    [
        {"use_cache": False},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 2, "suppress_tokens": [9]},
        {"attention_mask": None},
        {"pad_token_id": 1},
        {"pad_token_id": None},
        {"num_beams": 3, "early_stopping": True},
        {"num_beams": 3, "early_stopping": True, "pad_token_id": 1},
    ],
    ids=str,
)
def test_groups_that_end_at_different_times_are_padded_as_one_batch(settings, forwards):
    model, inputs = llama(), prompts(8) | {"max_new_tokens": 20, "eos_token_id": list(range(3, 12))} | settings
    with piped(model, ranks=4) as pipe:
        assert_same_tokens(pipe, model, **inputs)
    lengths = {
        model.generate(
            **{key: value[start : start + 2] if torch.is_tensor(value) else value for key, value in inputs.items()}
        ).shape[1]
        for start in range(0, 8, 2)
    }
    assert len(lengths) > 1 and forwards[:4] == [(2 * settings.get("num_beams", 1), 6)] * 4


def test_a_configuration_and_a_dict_of_outputs(forwards):
    model, ids = llama(), prompts(4)["input_ids"]
    settings = hf.GenerationConfig(max_new_tokens=3, return_dict_in_generate=True, pad_token_id=0)
    with piped(model) as pipe:
        output, expected = pipe.generate(ids, generation_config=settings), model.generate(ids, settings)
    assert type(output) is type(expected) and torch.equal(output.sequences, expected.sequences)
    assert forwards[0] == (2, 6)


STEP_OUTPUTS = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}


def assert_same_outputs(output, expected):
    assert type(output) is type(expected)
    expected = {key: value for key, value in expected.items() if not isinstance(value, hf.Cache)}
    torch.testing.assert_close(dict(output), expected)


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"schedule": "zb_v", "ranks": 3}),
        ("llama", {"tensor_parallel": 2}),
        ("llama", {"launch": "local"}),
        ("lora", {"memory_limit": 1000}),
        ("mamba", {}),
        ("t5", {}),
    ],
    ids=str,
)
def test_groups_give_the_plain_models_scores_and_logits_for_finished_rows_too(name, options):
    model = MODELS[name]().eval()
    inputs = prompts(length=LONG, left=name != "t5") | STEP_OUTPUTS | {"max_new_tokens": 12, "repetition_penalty": 1.5}
    inputs["eos_token_id"] = list(range(3, 14))
    with piped(model, **options) as pipe:
        assert_same_outputs(pipe.generate(**inputs), model.generate(**inputs))


@pytest.mark.parametrize("longest_first", [False, True])
@pytest.mark.parametrize("limit", [None, 1000])
def test_a_group_runs_again_only_if_a_later_wave_is_longer(limit, longest_first, forwards):
    model, inputs = llama(), prompts(6)
    settings = {"max_new_tokens": 40, "eos_token_id": list(range(3, 12)), "output_logits": True}
    new = model.generate(**inputs, **settings)[:, 6:]
    lengths, order = (torch.isin(new, torch.arange(3, 12)).long().argmax(1) + 1).sort(descending=longest_first)
    inputs = {key: value[order] for key, value in inputs.items()} | settings | {"return_dict_in_generate": True}
    with piped(model, ranks=3, memory_limit=limit) as pipe:
        assert_same_outputs(pipe.generate(**inputs), model.generate(**inputs))
    by_group = lengths.view(3, 2).amax(1).tolist()
    repeated = sum(length for length in by_group if length < max(by_group)) if limit and not longest_first else 0
    assert min(by_group) < max(by_group) < 40 and {rows for rows, _ in forwards} == {2}
    assert len(forwards) == 3 * max(by_group) + repeated


def test_sampled_scores_do_not_depend_on_the_groups():
    model, inputs = llama(), prompts(7) | STEP_OUTPUTS | {"max_new_tokens": 30, "eos_token_id": list(range(3, 12))}
    inputs |= {"do_sample": True, "top_k": 20, "temperature": 3.0, "num_return_sequences": 2}
    with piped(model, seed=1) as pipe:
        expected = pipe.generate(**inputs, logits_processor=[lambda _, scores: scores])  # as one group
    for limit in (None, 1000):
        with piped(model, seed=1, memory_limit=limit) as pipe:
            assert_same_outputs(pipe.generate(**inputs), expected)


def test_the_scores_and_logits_count_towards_the_memory_limit(forwards):
    model, inputs, rows = llama(vocab_size=1000), prompts(16) | {"min_new_tokens": 10, "max_new_tokens": 10}, []
    outputs = 2 * 16 * 10 * 1000 * 4
    with piped(model, memory_limit=bytes_in(list(model.parameters())) + outputs + 200_000) as pipe:
        for settings in ({}, STEP_OUTPUTS):
            pipe.generate(**inputs, **settings)
            rows.append(forwards[-1][0])
    assert rows[0] == 8 > rows[1] > 2


@pytest.mark.parametrize(("schedule", "ranks"), [("1f1b", 2), ("1f1b", 3), ("zb_v", 3), ("interleaved", 2)])
def test_all_ranks_work_in_every_round_but_the_first_and_last_few(schedule, ranks, monkeypatch):
    layers, worked, end_round, forward = [], [[] for _ in range(ranks)], Relay._round, LlamaMLP.forward

    def recorded(relay):
        worked[relay._context.pp_rank].append(bool(layers))
        layers.clear()
        return end_round(relay)

    model = llama(num_hidden_layers=12)
    with piped(model, schedule, ranks) as pipe:
        warm(pipe)
        monkeypatch.setattr(Relay, "_round", recorded)
        monkeypatch.setattr(LlamaMLP, "forward", lambda *args: layers.append(1) or forward(*args))
        pipe.generate(**prompts(24, LONG), min_new_tokens=6, max_new_tokens=6)
        stages = len(pipe.plan.placement)
    together = [all(in_round) for in_round in zip(*worked, strict=True)]
    assert len(together) > 3 * stages and all(together[ranks - 1 : -stages - 2])


@pytest.mark.parametrize(
    ("placement", "rounds"),
    [
        ([0, 0], 1),
        ([0, 1, 2], 3),
        ([0, 1, 2, 2, 1, 0], 4),
        ([0, 1] * 4, 2),
        ([0, 1, 1, 0] * 2, 2),
        ([0, 1, 0, 2], 4),
    ],
)
def test_the_rounds_in_a_lap(placement, rounds):
    assert rounds_in_lap(placement) == rounds


def test_with_two_laps_there_is_a_group_for_each_rank_and_none_meets_another(monkeypatch, caplog):
    model, end_round, led = llama(num_hidden_layers=12, tie_word_embeddings=False), Relay._round, set()

    def recorded(relay):
        led.add(len(relay._outbox))
        return end_round(relay)

    with piped(model, "interleaved", 3, memory_limit="2MiB") as pipe, caplog.at_level(logging.INFO, "stagewise"):
        monkeypatch.setattr(Relay, "_round", recorded)
        assert_same_tokens(pipe, model, **prompts(48, LONG), max_new_tokens=8, eos_token_id=ENDS)
    assert "6 groups, 3 at a time, and in 3 parts" in caplog.text and max(led) == 1


def test_prompts_go_through_the_ranks_in_parts(forwards):
    model = llama()
    with piped(model) as pipe:
        assert_same_tokens(pipe, model, **prompts(12, LONG), min_new_tokens=2, max_new_tokens=2)
    assert forwards == [(3, LONG)] * 4 + [(6, 1)] * 2


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("sample", [False, True])
def test_finished_rows_leave(ranks, sample, forwards):
    with piped(llama(), ranks=ranks) as pipe:
        new = pipe.generate(**prompts(), max_new_tokens=12, eos_token_id=ENDS, do_sample=sample)[:, 6:]
    is_end = torch.isin(new, torch.tensor(ENDS)).long()
    needed = int((is_end.cumsum(1) - is_end == 0).sum())
    spare = sum(rows == 2 for rows, _ in forwards)  # each of these may have one row that has finished
    assert needed <= sum(rows for rows, _ in forwards) <= needed + spare < 0.8 * new.numel()
    assert min(rows for rows, _ in forwards) >= 2, "some models treat a single row differently"


def test_what_a_prompt_s_forward_writes_to_the_model_lasts(monkeypatch):
    model, forward = llama(), hf.LlamaModel.forward

    def noting(self, input_ids, **kwargs):
        if input_ids.shape[1] == LONG:  # planning's batch is shorter
            self.sign = -1
        output = forward(self, input_ids, **kwargs)
        output.last_hidden_state = output.last_hidden_state * getattr(self, "sign", 1)
        return output

    monkeypatch.setattr(hf.LlamaModel, "forward", noting)
    inputs = prompts(12, LONG) | {"min_new_tokens": 3, "max_new_tokens": 3}
    with piped(model) as pipe:
        assert pipe.generate(**inputs).tolist() == model.generate(**inputs).tolist()


def test_rows_leave_after_a_stop_string(forwards):
    letters = {letter: index for index, letter in enumerate("0123abcdefghijklmnopqrstuvwxyz")}
    backend = Tokenizer(models.BPE(letters, []))
    backend.decoder = decoders.Fuse()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend)
    model, inputs = llama(), prompts() | {"max_new_tokens": 10, "eos_token_id": 1, "tokenizer": tokenizer}
    with piped(model, ranks=1) as pipe:
        assert_same_tokens(pipe, model, **inputs)
        without = sum(rows for rows, _ in forwards)
        forwards.clear()
        assert_same_tokens(pipe, model, **inputs, stop_strings=list("ghijklmn"))
    assert sum(rows for rows, _ in forwards) < without


def test_the_memory_limit_bounds_the_caches_in_flight(monkeypatch):
    caches, sizes, update = [], [], hf.DynamicCache.update
    model, inputs = llama(), prompts(41, 30) | {"min_new_tokens": 30, "max_new_tokens": 30}
    expected, room = model.generate(**inputs), 400_000

    def recorded(cache, *args, **kwargs):
        result = update(cache, *args, **kwargs)
        if args[2] == 0 and is_generating():  # rank 0 has the first layer
            caches[:] = [ref for ref in caches if ref() not in (None, cache)] + [weakref.ref(cache)]
            tensors = [tensor for ref in caches for layer in ref().layers for tensor in (layer.keys, layer.values)]
            sizes.append((len(caches), bytes_in([tensor for tensor in tensors if type(tensor) is torch.Tensor])))
        return result

    monkeypatch.setattr(hf.DynamicCache, "update", recorded)
    peaks = []
    for limit in (None, [bytes_in(list(model.parameters())) // 2 + room, "1GiB"]):
        with piped(model, memory_limit=limit) as pipe:
            sizes.clear()
            assert torch.equal(pipe.generate(**inputs), expected)
        peaks.append(max(size for _, size in sizes))
    assert room / 4 < peaks[1] < room < peaks[0] / 2
    assert max(count for count, _ in sizes) == 2


def test_with_too_little_memory_the_smallest_groups_run_one_by_one(forwards):
    model = llama()
    with piped(model, memory_limit=1000) as pipe:
        assert_same_tokens(pipe, model, **prompts(5), min_new_tokens=2, max_new_tokens=2)
    assert forwards == [(2, 6), (2, 1), (3, 6), (3, 1)]


def favour_the_next_row(input_ids, scores):
    return scores.roll(1, 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"logits_processor": [favour_the_next_row]},
        {"stopping_criteria": [lambda ids, _: (ids[:, -1] == ids[0, -1]).roll(1)]},
        {"prefix_allowed_tokens_fn": lambda row, _: [row + 7, row + 8]},
        {"cache_implementation": "static"},
        {"max_time": 1000.0},
        {"num_beams": 2, "return_dict_in_generate": True},
        {"output_scores": True, "output_hidden_states": True, "return_dict_in_generate": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_calls_that_may_see_the_whole_batch_get_it(settings, forwards):
    model, inputs = llama(), prompts() | {"max_new_tokens": 6, "eos_token_id": ENDS} | settings
    with piped(model) as pipe:
        output, expected = pipe.generate(**inputs), model.generate(**inputs)
    if not torch.is_tensor(expected):
        expected = {key: expected[key] for key in expected if not isinstance(expected[key], hf.Cache)}
        output = dict(output)
    torch.testing.assert_close(output, expected)
    assert {rows for rows, _ in forwards} == {13 * settings.get("num_beams", 1)}


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_a_model_that_mixes_rows_gets_the_whole_batch():
    model = llama()
    model.model.layers[2].mlp = nn.Sequential(Centred(), model.model.layers[2].mlp)
    with piped(model) as pipe, pytest.warns(UserWarning, match="ranks take turns"):
        assert_same_tokens(pipe, model, **prompts(), max_new_tokens=6, eos_token_id=ENDS)


class Noisy(nn.Module):
    def __init__(self, in_prompt):
        super().__init__()
        self.in_prompt = in_prompt

    def forward(self, x):
        return x + torch.randn_like(x) if (x.shape[1] > 1) == self.in_prompt else x


@pytest.mark.timeout(120)
@pytest.mark.parametrize("in_prompt", [True, False])
def test_the_tokens_of_a_model_that_draws_random_numbers_do_not_depend_on_the_groups(in_prompt):
    model, inputs = llama(), prompts(13, LONG) | {"max_new_tokens": 6, "eos_token_id": ENDS}
    model.model.layers[4].mlp = nn.Sequential(Noisy(in_prompt), model.model.layers[4].mlp)
    with piped(model, seed=1) as pipe:
        expected = pipe.generate(**inputs, logits_processor=[lambda _, scores: scores])  # as one group
    for options in ({"ranks": 1}, {"ranks": 3, "schedule": "zb_v"}, {"replicas": 2}, {"launch": "local"}):
        with piped(model, seed=1, **options) as pipe:
            assert torch.equal(pipe.generate(**inputs), expected), options
    assert_no_threads_are_left()


@pytest.mark.parametrize("options", [{"tensor_parallel": 2}, {"replicas": 2}], ids=str)
def test_sampling_and_other_inline_ranks_do_not_count_as_the_models_draws(options, caplog):
    with piped(llama(), **options) as pipe, caplog.at_level(logging.INFO, "stagewise"):
        pipe.generate(**prompts(13, LONG), max_new_tokens=4, do_sample=True)
    assert "run in 2 groups" in caplog.text and "as one group" not in caplog.text


def test_a_rotary_embedding_that_depends_on_the_longest_row_gets_the_whole_batch():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10.0}
    model = llama(max_position_embeddings=4, rope_parameters=rope)
    inputs = prompts(13, 30) | {"max_new_tokens": 6}
    with piped(model) as pipe:
        assert torch.equal(pipe.generate(**inputs), model.generate(**inputs))


def test_a_model_with_its_own_kind_of_cache_gets_the_whole_batch():
    config = hf.RwkvConfig(vocab_size=30, hidden_size=16, num_hidden_layers=2, rescale_every=0)
    model = hf.RwkvForCausalLM(config).float().eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    inputs = {"input_ids": prompts()["input_ids"], "max_new_tokens": 6}
    with piped(model) as pipe:
        assert torch.equal(pipe.generate(**inputs), model.generate(**inputs))


class Remembering(hf.LlamaForCausalLM):
    """Keeps a tensor with a row for each prompt, as vision-language models keep their positions' offsets."""

    def forward(self, input_ids, attention_mask=None, position_ids=None, **kwargs):
        if input_ids.shape[1] > 1:
            self.favourites = nn.functional.one_hot(input_ids[:, -1:], 30)
        output = super().forward(input_ids, attention_mask, position_ids, **kwargs)
        output.logits = output.logits + 3 * self.favourites
        return output


def test_each_group_has_its_own_attributes(caplog):
    model = Remembering(llama().config).eval()
    with piped(model) as pipe, caplog.at_level(logging.INFO, "stagewise"):
        assert_same_tokens(pipe, model, **prompts(13, LONG), max_new_tokens=6, eos_token_id=ENDS)
    assert "run in 2 groups" in caplog.text


def test_groups_run_under_autocast(monkeypatch):
    dtypes, forward = set(), LlamaMLP.forward
    with piped(llama().float(), precision="bf16") as pipe:
        warm(pipe)
        monkeypatch.setattr(
            LlamaMLP, "forward", lambda *a: dtypes.add(((y := forward(*a)).dtype, y.requires_grad)) or y
        )
        pipe.generate(**prompts(13, LONG), max_new_tokens=2)
    assert dtypes == {(torch.bfloat16, False)}


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    "options",
    [
        {"ranks": 1},
        {"ranks": 3},
        {"replicas": 2, "shard": "parameters"},
        {"tensor_parallel": 2},
        {"launch": "local"},
        {"launch": "local", "tensor_parallel": 2},
    ],
    ids=str,
)
def test_a_failure_in_one_group_ends_all_and_leaves_the_pipeline_usable(options):
    model, inputs = llama().float(), prompts(13, LONG) | {"max_new_tokens": 5, "eos_token_id": ENDS}
    bad = inputs["input_ids"].clone()
    bad[-1, -1] = 99
    with piped(model, **options) as pipe:
        assert_same_tokens(pipe, model, **inputs)
        with pytest.raises(sw.RankError, match="index out of range"):
            pipe.generate(**inputs | {"input_ids": bad})
        assert_no_threads_are_left()
        assert_same_tokens(pipe, model, **inputs)


@pytest.mark.parametrize("after", [0, 7, 30])
@pytest.mark.parametrize("options", [{"schedule": "zb_v"}, {"tensor_parallel": 2}], ids=str)
def test_a_failure_on_one_rank_at_any_time(after, options, monkeypatch):
    model, forward, calls = llama().float(), LlamaMLP.forward, []
    inputs = prompts(13, LONG) | {"min_new_tokens": 5, "max_new_tokens": 5}

    def failing(*args):
        calls.append(None)
        if len(calls) == after + 1:
            raise ValueError("a bad layer")
        return forward(*args)

    with piped(model, **options) as pipe:
        warm(pipe)
        monkeypatch.setattr(LlamaMLP, "forward", failing)
        with pytest.raises(sw.RankError, match="a bad layer"):
            pipe.generate(**inputs)
        assert_no_threads_are_left()
        assert_same_tokens(pipe, model, **inputs)


@pytest.mark.timeout(120)
def test_each_replica_has_its_own_prompts_under_torchrun(tmp_path):
    source = """
        import torch, stagewise as sw
        from generating import ENDS, assert_same_tokens, llama, prompts

        torch.manual_seed(0)
        model = llama()
        with sw.Pipeline(model, ranks=2, replicas=2, data="replica", device="cpu", timeout=60) as pipe:
            for rows in ([1, 13], [13, 5]):
                torch.manual_seed(pipe.replica)
                assert_same_tokens(pipe, model, **prompts(rows[pipe.replica], 48), max_new_tokens=6, eos_token_id=ENDS)
    """
    job(write(tmp_path, source), 4, timeout=100)


@pytest.mark.parametrize("tied", [False, True])
def test_the_ranks_that_hold_a_tied_output_layer_share_its_work(tied, monkeypatch):
    weights, forward = [], nn.Linear.forward

    def recorded(layer, x):
        if layer.out_features == SIZES["vocab_size"] and is_generating():
            weights.append(id(layer.weight))  # each rank has a copy of the model
        return forward(layer, x)

    monkeypatch.setattr(nn.Linear, "forward", recorded)
    with piped(llama(tie_word_embeddings=tied)) as pipe:
        pipe.generate(**prompts(), min_new_tokens=3, max_new_tokens=3)
    assert [weights.count(weight) for weight in set(weights)] == ([3, 3] if tied else [6])


@pytest.mark.parametrize("early", [0, 1])
def test_ranks_that_stop_at_different_times_raise(early):
    calls = []

    def stop_on_one_rank(ids, _):
        calls.append(None)
        return torch.full((len(ids),), len(calls) == 1 + early)

    model, inputs = llama(), prompts(3) | {"min_new_tokens": 4, "max_new_tokens": 4}
    with piped(model) as pipe:
        with pytest.raises(sw.ConfigError, match="different tokens"):
            pipe.generate(**inputs, stopping_criteria=[stop_on_one_rank])
        assert_same_tokens(pipe, model, **inputs)
