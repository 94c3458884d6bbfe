"""A sample has the model's distribution, and depends only on the seed, the call, the step and the row."""

import pytest
import torch
from generating import ENDS, llama, piped, prompts

from stagewise.runtime.generation.sampling import sample


def assert_drawn_from(draws, probabilities):
    """Each count must be within five standard deviations of its mean, and so be 0 where the probability is."""
    counts, means = torch.bincount(draws, minlength=len(probabilities)), len(draws) * probabilities
    assert ((counts - means).abs() <= 5 * (means * (1 - probabilities)).sqrt() + (means > 0)).all()


@pytest.mark.parametrize("classes", [1, 2, 9, 23])
def test_the_distribution(classes):
    probabilities = torch.rand(classes).square()
    probabilities[5:11] = 0
    probabilities /= probabilities.sum()
    assert_drawn_from(sample(probabilities.float().expand(100_000, -1), seed=1, first_row=0)[:, 0], probabilities)


def test_a_row_gets_the_same_draw_in_any_company():
    probabilities = torch.rand(50, 1000)
    assert torch.equal(sample(probabilities[17:31], 3, first_row=17), sample(probabilities, 3, first_row=0)[17:31])


def test_invalid_probabilities_raise():
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        sample(torch.tensor([[0.5, torch.nan, 0.5]]), 0, 0)


def test_pairs_of_tokens_have_the_models_joint_distribution():
    model, prompt = llama(vocab_size=5, num_hidden_layers=2, initializer_range=0.2), torch.tensor([[1, 2]])
    with torch.no_grad():
        logits = model(torch.cat([prompt.expand(5, 2), torch.arange(5)[:, None]], 1)).logits
    joint = logits[0, -2].softmax(0)[:, None] * logits[:, -1].softmax(1)
    with piped(model) as pipe:
        settings = {"do_sample": True, "num_return_sequences": 1500, "max_new_tokens": 2, "eos_token_id": None}
        tokens = pipe.generate(prompt.expand(4, 2), **settings)
    assert_drawn_from(5 * tokens[:, 2] + tokens[:, 3], joint.flatten())


@pytest.mark.timeout(120)
def test_a_sample_depends_neither_on_the_ranks_nor_on_the_groups():
    model, inputs = llama(), prompts(13, 48) | {"max_new_tokens": 8, "eos_token_id": ENDS, "do_sample": True}
    inputs |= {"temperature": 3.0, "top_p": 0.9, "num_return_sequences": 2}

    def samples(seed=1, settings=(), **options):
        with piped(model, seed=seed, **options) as pipe:
            return [pipe.generate(**inputs, **dict(settings)).tolist() for _ in range(2)]

    expected = samples(settings={"logits_processor": [lambda _, scores: scores]})  # one group, from which no row leaves
    assert expected[0] != expected[1] and expected != samples(seed=2)
    for options in (
        {"ranks": 1},
        {"ranks": 3, "schedule": "zb_v"},
        {"memory_limit": 1000},
        {"replicas": 2},
        {"launch": "local"},
    ):
        assert samples(**options) == expected, options
