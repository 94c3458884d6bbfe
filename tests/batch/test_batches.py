"""Compare the pipeline with the unsplit model, for batches whose rows do not lie along dimension 0."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches, dense, pipeline, plain, sgd
from torch import nn

import stagewise as sw
from stagewise.batch.arguments import Batch, summary
from stagewise.batch.joining import joined
from stagewise.batch.readings import form_and_rows, readings
from stagewise.batch.rows import Rows

transformers = pytest.importorskip("transformers")
# A microbatch without images takes another path through the model than one with images.
pytestmark = pytest.mark.filterwarnings("ignore:Stage .* on a branch that planning did not see")

IMAGE, VIDEO, START, END = 3, 4, 5, 6
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 40, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
CLIP = SIZES | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
# Each entry has the number of images in each row. In the first two entries, those add up to the number of rows.
COUNTS = [(3, 0, 0, 1), (0, 0, 2, 2), (1, 2, 0, 3, 1)]


@pytest.fixture(autouse=True)
def _all_in_float64(monkeypatch):
    """transformers rounds to float32 for norms and the loss, which would need a tolerance that hides more."""
    to = torch.Tensor.to

    def precise_to(tensor, *args, **kwargs):
        return to(tensor, *(torch.float64 if arg is torch.float32 else arg for arg in args), **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", precise_to)
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)


def form(batch, model):
    return form_and_rows(batch, model)[0]


def note_tokens(module, args):
    sw.log_metric("tokens", args[0].numel())


def check(model, batches, **options):
    """Compare the loss and every gradient, and see that the batch was really cut."""
    reference = copy.deepcopy(model)
    model.get_input_embeddings().register_forward_pre_hook(note_tokens)
    with pipeline(model, **{"loss_fn": None, "microbatches": 3} | options) as pipe:
        for batch in batches:
            result = assert_matches(pipe, reference, reference(**batch).loss, **batch)
            assert result.metrics["tokens"] < 0.8 * batch["input_ids"].numel()
            reading = readings(Batch((), batch), model)[0]
            microbatches = Rows(Batch((), batch), reading, model).cut(3)
            assert summary(joined(microbatches, reading, model)) == summary(Batch((), batch))


def words(count):
    return torch.randint(10, 40, (count,)).tolist()


def padded(rows):
    length = max(map(len, rows))
    ids = torch.tensor([row + [0] * (length - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids < 10, -100)}


def llava():
    config = transformers.LlavaConfig(text_config=TEXT, vision_config=CLIP, image_token_index=IMAGE)
    return transformers.LlavaForConditionalGeneration(config)


def llava_batch(counts):
    """The images of a row touch, so that the runs of placeholders do not count them."""
    rows = [words(2) + [IMAGE] * 4 * count + words(3 + row) for row, count in enumerate(counts)]
    return padded(rows) | {"pixel_values": torch.randn(sum(counts), 3, 8, 8)}


def qwen(name):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 2, "hidden_size": 16}
    if name == "qwen2_vl":
        vision |= {"embed_dim": 16}
    else:
        vision |= {"out_hidden_size": 16, "intermediate_size": 24}
    if name == "qwen3_vl":
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    tokens = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
    text = TEXT | {"rope_parameters": rope}
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=vision, **tokens)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float64)


def qwen_batch(images, videos=(), run_for_each_frame=False):
    rows, image_grids, video_grids = [], [], []
    for row, count in enumerate(images):
        tokens = words(2)
        for _ in range(count):
            height, width = [(2, 4), (4, 4), (6, 2)][len(image_grids) % 3]
            image_grids.append([1, height, width])
            tokens += [START, *[IMAGE] * (height * width // 4), END]
        for _ in range(videos[row] if videos else 0):
            frames = 2 + len(video_grids)
            video_grids.append([frames, 2, 4])
            if run_for_each_frame:
                tokens += [START, VIDEO, VIDEO, END] * frames
            else:
                tokens += [START, *[VIDEO] * 2 * frames, END]
        rows.append(tokens + words(3 + row))
    batch = padded(rows)
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE) + 2 * (batch["input_ids"] == VIDEO)
    media = [("pixel_values", "image_grid_thw", image_grids), ("pixel_values_videos", "video_grid_thw", video_grids)]
    for pixels, name, grids in media:
        if grids:
            batch[name] = torch.tensor(grids)
            batch[pixels] = torch.randn(int(batch[name].prod(1).sum()), 3 * 2 * 2 * 2)
    return batch


def llama(**settings):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | settings))


def flattened(lengths, **options):
    return transformers.DataCollatorWithFlattening(**options)([{"input_ids": words(length)} for length in lengths])


@pytest.mark.parametrize("replicas", [1, 2])
def test_llava_with_any_number_of_images_in_a_row(replicas):
    check(llava(), [llava_batch(counts) for counts in COUNTS], replicas=replicas)


def test_a_microbatch_without_images_gets_none_and_the_form_does_not_count_images():
    model, batches = llava(), [Batch((), llava_batch(counts)) for counts in COUNTS]
    assert len({form(batch, model) for batch in batches}) == 1
    reading = readings(batches[0], model)[0]
    assert str(reading) == "Microbatches get pixel_values with the images of their own rows."
    rows, pixels = Rows(batches[0], reading, model), batches[0].kwargs["pixel_values"]
    assert rows.take([1, 2]).kwargs["pixel_values"] is None
    assert torch.equal(rows.take([3, 1, 0, 3]).kwargs["pixel_values"], pixels[[3, 0, 1, 2, 3]])
    batches[0].kwargs["pixel_values"] = pixels[:3]
    with pytest.raises(sw.ConfigError, match="images in pixel_values do not match the placeholder tokens"):
        Rows(batches[0], reading, model).cut(2)


@pytest.mark.parametrize("name", ["llava_next", "llava_onevision"])
def test_tiled_images_of_different_sizes(name):
    settings = {"image_token_index": IMAGE, "image_grid_pinpoints": [[8, 16], [16, 8], [16, 16]]}
    settings |= {"vision_feature_select_strategy": "default", "text_config": TEXT | {"model_type": "llama"}}
    config = transformers.AutoConfig.for_model(name, vision_config=CLIP, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float64)
    batches = []
    for counts in COUNTS:
        sizes = torch.tensor([[8, 16], [30, 9], [16, 16], [9, 20]] * 2)[: sum(counts)]
        images = {"pixel_values": torch.randn(len(sizes), 5, 3, 8, 8), "image_sizes": sizes}
        if name == "llava_onevision":
            images["batch_num_images"] = torch.tensor(counts)
        features = iter(model.get_image_features(**images).pooler_output)
        rows = [words(2) + [IMAGE] * sum(len(next(features)) for _ in range(count)) + words(3) for count in counts]
        batches.append(padded(rows) | images)
    check(model, batches)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_patches_of_images_and_videos(name):
    batches = [qwen_batch(counts) for counts in COUNTS]
    batches.append(qwen_batch((1, 0, 0, 2), videos=(0, 2, 0, 1), run_for_each_frame=name == "qwen3_vl"))
    if name == "qwen2_5_vl":
        batches[-1]["second_per_grid_ts"] = torch.tensor([1.0, 2.0, 3.0])
    check(qwen(name), batches)


@pytest.mark.parametrize(("axes", "counts"), [(3, (1, 0, 2)), (4, (1, 0, 2)), (3, (1, 0, 2, 1)), (4, (1, 0, 2, 1))])
def test_positions_with_several_axes(axes, counts):
    batch = qwen_batch(counts)
    batch["position_ids"] = torch.randint(20, (axes, *batch["input_ids"].shape))
    check(qwen("qwen2_vl"), [batch])


def test_images_under_peft():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    check(peft.get_peft_model(llava(), config), [llava_batch(COUNTS[2])])


def test_images_passed_by_position_to_a_module_around_the_model():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = llava()

        def forward(self, pixel_values, input_ids):
            return self.inner(input_ids=input_ids, pixel_values=pixel_values).logits

    model, batch = Wrapper(), llava_batch(COUNTS[0])
    args, y = (batch["pixel_values"], batch["input_ids"]), torch.randn(*batch["input_ids"].shape, 40)
    with pipeline(model, microbatches=2) as pipe:
        assert_matches(pipe, model, F.mse_loss(model(*args), y), *args, target=y)


def test_given_images_that_add_up_to_the_rows_by_chance():
    model, batch = llava(), llava_batch((3, 0, 0, 1))
    arguments = {"pixel_values": sw.Microbatches(batch["pixel_values"].split([3, 1]))}
    arguments |= {name: value for name, value in batch.items() if name not in arguments}
    with pipeline(model, loss_fn=None) as pipe:
        assert_matches(pipe, model, model(**batch).loss, **arguments)


COLLATIONS = [{}, {"return_flash_attn_kwargs": True}, {"return_flash_attn_kwargs": True, "return_seq_idx": True}]


@pytest.mark.parametrize("options", COLLATIONS)
def test_flattened_documents(options):
    check(llama(), [flattened(lengths, **options) for lengths in [(5, 2, 7, 3, 4), (3, 6, 4)]])


@pytest.mark.parametrize("options", [*COLLATIONS, {"return_position_ids": False, "return_seq_idx": True}])
def test_documents_are_taken_as_the_collator_would_have_made_them(options):
    collate = transformers.DataCollatorWithFlattening(**options)
    documents = [{"input_ids": words(length)} for length in (5, 1, 7, 3)]
    batch = Batch((), collate(documents))
    cut, whole = readings(batch, None)[:2]
    assert cut.guessed and not whole.guessed and Rows(batch, whole, None).count == 1
    assert form(batch, None) == form(Batch((), collate(documents[:1])), None)
    rows = Rows(batch, cut, None)
    parts = [rows.take([3, 1, 1]), *rows.cut(2)]
    for part, indices in zip(parts, [(3, 1, 1), (0, 1), (2, 3)], strict=True):
        torch.testing.assert_close(part.kwargs, collate([documents[index] for index in indices]))
        assert part.rows == len(indices)
    torch.testing.assert_close(joined(parts[1:], cut, None).kwargs, batch.kwargs)


def test_documents_whose_first_labels_count_are_not_cut():
    """The last token of one document is then trained to predict the next one's first."""
    batch = Batch((), flattened((5, 2, 7), separator_id=11))
    assert Rows(batch, readings(batch, None)[0], None).count == 1
    assert form(batch, None) != form(Batch((), flattened((5, 2, 7))), None)


def test_documents_that_the_model_does_not_keep_apart():
    """With a cache, transformers masks only the future, so that a document sees those before it."""
    model, batch = llama(use_cache=True), flattened((5, 2, 7, 3, 4), return_flash_attn_kwargs=True)
    first, rest = Rows(Batch((), batch), readings(Batch((), batch), model)[0], model).cut_to([1, 4])
    apart = torch.cat([model(**first.kwargs).logits, model(**rest.kwargs).logits], 1)
    assert not torch.allclose(apart, model(**batch).logits)
    with pipeline(model, loss_fn=None) as pipe, pytest.warns(UserWarning, match="one microbatch.*use_cache=False"):
        assert_matches(pipe, model, model(**batch).loss, **batch)


def test_along():
    class Recurrent(nn.LSTM):
        def forward(self, x, state):
            return super().forward(x, state)[0][-1]

    model = plain([Recurrent(6, 6, num_layers=2), dense()])
    x, state, y = torch.randn(5, 5, 6), (torch.randn(2, 5, 6), torch.randn(2, 5, 6)), torch.randn(5, 6)
    output = model[1](model[0](x, state))
    args = sw.Along(x, 1), sw.Along(state, -2)
    with pipeline(model, microbatches=3) as pipe:
        assert_matches(pipe, model, F.mse_loss(output, y), *args, target=y)
        torch.testing.assert_close(pipe(*args), output)


def test_fit_counts_the_rows_of_other_layouts():
    def rows_reported(model, batch, **options):
        reports = []
        with pipeline(model, optimizer=sgd, **options) as pipe:
            pipe.fit([batch], epochs=1, on_step=reports.append, progress=False)
        return [report.rows for report in reports]

    x = sw.Along(torch.randn(7, 4, 6), 1)
    assert rows_reported(plain([dense(), dense()]), (x, x)) == [4]
    assert rows_reported(qwen("qwen2_vl"), qwen_batch((1, 2, 0, 3, 1)), loss_fn=None) == [5]


def test_an_estimate_cuts_other_layouts():
    x = sw.Along(torch.randn(7, 4, 6), 1)
    settings = {"ranks": 2, "microbatches": 8, "hardware": "h100"}
    assert sw.make_plan(plain([dense(), dense()]), (x, x), loss_fn=F.mse_loss, **settings).microbatches == 4
    assert sw.make_plan(llava(), llava_batch((1, 2, 0, 3, 1)), **settings).microbatches == 5
