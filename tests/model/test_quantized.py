"""LoRA on a base that bitsandbytes or torchao has quantised."""

import processes
import pytest
import torch
import transformers as hf
from language_models import assert_matches_unsplit, batch
from oracle import assert_matches, mlp, pipeline, sgd
from quantized_models import METHODS, assert_same_bits, loaded, on_meta, parts, piped, save_base, settings, with_lora
from safetensors.torch import load_file, save_file
from torch import nn

import stagewise as sw
from stagewise.model.state import absent

bnb = pytest.importorskip("bitsandbytes")
pytest.importorskip("torchao")


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def stored_nf4(base, tmp_path_factory):
    loaded(base, "nf4").save_pretrained(folder := tmp_path_factory.mktemp("nf4"))
    return folder


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("nf4", {"schedule": "zb_v", "recompute": "always"}),
        thorough("fp4", {"replicas": 2, "shard": "gradients"}),
        ("int8", {"schedule": "auto", "recompute": "offload"}),
        ("torchao", {"schedule": "zb_h1"}),
    ],
)
@pytest.mark.filterwarnings("error:The (pipeline|batch)")
def test_lora_is_exact_and_comes_back(base, method, options):
    model, arguments = with_lora(loaded(base, method)), batch()
    model(**arguments)  # an 8-bit layer's first forward moves its scales
    with piped(model, optimizer=sgd, **options) as pipe:
        assert_same_bits(pipe.state_dict(), model.state_dict())
        assert_matches_unsplit(pipe, model, arguments)
        pipe.optimizer_step()
        pipe.copy_to(model)
        assert_same_bits(pipe.state_dict(), model.state_dict())
        assert_matches_unsplit(pipe, model, arguments)
        pipe.verify(**arguments)
        assert pipe.eval_step(**arguments) == pytest.approx(model.eval()(**arguments).loss.item(), rel=1e-5)
        prompt = {"input_ids": arguments["input_ids"][:2, :4], "max_new_tokens": 3}
        assert torch.equal(pipe.generate(**prompt), model.generate(**prompt))


@pytest.mark.parametrize("method", ["nf4", thorough("int8"), thorough("torchao")])
def test_local_workers(base, method):
    model = with_lora(loaded(base, method))
    with piped(model, launch="local") as pipe:
        assert_matches_unsplit(pipe, model, batch())
        assert_same_bits(pipe.state_dict(), model.state_dict())


def test_a_job(base, tmp_path):
    source = f"""
        from language_models import assert_matches_unsplit, batch
        from quantized_models import *
        for method in ("nf4", "int8", "torchao"):
            model = with_lora(loaded({str(base)!r}, method))
            with piped(model, "auto", launch="torchrun") as pipe:
                assert_matches_unsplit(pipe, model, batch())
                assert_same_bits(pipe.state_dict(), model.state_dict())
    """
    processes.job(processes.write(tmp_path, source), 2)


def test_gradient_checkpointing_and_dora(base):
    model = loaded(base, "nf4")
    model.gradient_checkpointing_enable()
    model = with_lora(model, use_dora=True)  # it reads the weight from outside the quantised layer
    with piped(model) as pipe:
        assert_matches_unsplit(pipe, model, batch())


def test_an_evaluation_does_not_spoil_the_weights(base):
    """On some CPUs, bitsandbytes would rearrange them for a kernel that has no backward."""
    model, arguments = with_lora(loaded(base, "nf4")), batch()
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = True
    with piped(model) as pipe:
        pipe.eval_step(**arguments)
        assert_matches_unsplit(pipe, model, arguments)


def held_bytes(modules, _):
    """Count every tensor that a worker's model leads to, including those in attributes."""
    from stagewise.model.state.blueprint import reachable

    tensors = [item for item in reachable(vars(modules)["_root"]) if isinstance(item, torch.Tensor)]
    assert not any(isinstance(value, torch.Tensor) for tensor in tensors for value in vars(tensor).values())
    return sum(tensor.nbytes for tensor in tensors if not absent.is_absent(tensor))


@pytest.mark.parametrize("method", ["nf4", "int8", "torchao"])
def test_a_rank_keeps_only_its_own_weights_and_the_plan_counts_them(base, method):
    model = with_lora(loaded(base, method))
    with piped(model) as pipe:
        pipe.forward_backward(**batch())
        sizes = {name: size for unit in pipe.plan.units for name, size in unit.tensors.items()}
        counted = [sum(sizes[name].bytes for name in sizes if rank in pipe.plan.holders[name]) for rank in (0, 1)]
        assert pipe.on_ranks(held_bytes) == pytest.approx(counted, abs=64)  # no unit has the rotary table's copy
    name = "base_model.model.model.layers.0.mlp.up_proj.base_layer.weight"
    known = {"nf4": 96 * 32 + 96 + 4 * (16 + 1 + 1 + 256), "int8": 96 * (64 + 4)}
    real = known.get(method) or sum(part.nbytes for part in parts(model.get_parameter(name)))
    assert sizes[name].parameters == 96 * 64 and real <= sizes[name].bytes < real + 256


@pytest.mark.parametrize("method", ["nf4", "int8", thorough("torchao")])
def test_saving_and_loading_carry_the_scales(base, tmp_path, method):
    model, other = (with_lora(loaded(folder, method)) for folder in (base, save_base(tmp_path / "other", seed=5)))
    arguments, state, other_state = batch(), model.state_dict(), other.state_dict()
    with piped(model) as pipe:
        pipe.save(tmp_path / "run")
    with piped(other, ranks=3, replicas=2, shard="optimizer") as pipe:
        pipe.load(tmp_path / "run")
        assert_same_bits(pipe.state_dict(), state)
        pipe.load_state_dict(other_state)
        assert_matches_unsplit(pipe, other, arguments)
        model(**arguments)
        pipe.copy_to(model)
    assert model(**arguments).loss == other(**arguments).loss


def test_weights_that_are_quantised_otherwise_are_refused(base, tmp_path):
    with piped(loaded(base, "nf4")) as pipe:
        pipe.save(tmp_path)
        state = pipe.state_dict()
        for other, message in (("fp4", "q_proj.weight is fp4"), (None, "q_proj.weight is not quantised")):
            with pytest.raises(sw.ConfigError, match=message):
                pipe.load_state_dict(loaded(base, other).state_dict())
        with pytest.raises(sw.ConfigError, match=r"q_proj\.weight is incomplete"):
            pipe.load_state_dict({key: value for key, value in state.items() if "quant_map" not in key})
    with piped(loaded(base, "fp4")) as pipe, pytest.raises(sw.ConfigError, match=r"\(nf4 of float32.* for fp4"):
        pipe.load(tmp_path)


@pytest.mark.parametrize(("method", "family"), [*((method, "qwen2") for method in METHODS), ("nf4", "gpt2")])
def test_quantising_on_reading_gives_the_librarys_bits(tmp_path, method, family):
    folder = save_base(tmp_path, family)
    if method == "int8" or family == "gpt2":
        empty, options = on_meta(folder, method), {}
    else:
        options = {"dtype": torch.bfloat16}
        hollow = {"quantization_config": settings(method), "device_map": "meta", "use_kernels": False}
        empty = hf.AutoModelForCausalLM.from_pretrained(folder, **hollow, **options)
    with piped(empty, weights=folder) as pipe:
        assert_same_bits(pipe.state_dict(), loaded(folder, method, **options).state_dict())


@pytest.mark.parametrize("method", ["nf4", "int8"])
def test_a_folder_that_is_stored_quantised(base, tmp_path, method):
    with piped(loaded(base, method)) as pipe:
        pipe.save_pretrained(tmp_path)
    assert_same_bits(loaded(tmp_path).state_dict(), loaded(base, method).state_dict())
    model = with_lora(loaded(tmp_path))
    with piped(with_lora(on_meta(tmp_path), random=False), weights=tmp_path) as pipe:
        state = pipe.state_dict()
        state |= {key: value for key, value in model.state_dict().items() if "lora_" in key}
        assert_same_bits(state, model.state_dict())
        pipe.load_state_dict(state)
        assert_matches_unsplit(pipe, model, batch())
    with pytest.raises(sw.ConfigError, match="is quantised, but the model's layer is not"):
        piped(loaded(base), weights=tmp_path)


def test_the_settings_of_the_files_count(base, tmp_path):
    expected = loaded(base, "fp4", dtype=torch.bfloat16)
    expected.save_pretrained(tmp_path)
    empty = on_meta(base, "nf4")
    for folder, model in ((tmp_path, expected), (base, loaded(base, "nf4"))):
        with piped(empty, weights=folder) as pipe:
            got, wanted = (
                {key: value for key, value in state.items() if "_proj.weight" in key}
                for state in (pipe.state_dict(), model.state_dict())
            )
            assert_same_bits(got, wanted)
    with pytest.raises(sw.ConfigError, match=r"it is fp4 of bfloat16 \[\d+, \d+\], and the model has int8"):
        piped(on_meta(base, "int8"), weights=tmp_path)


@pytest.mark.parametrize(
    ("ending", "damage", "message"),
    [
        (".absmax", lambda scales: scales[:-1], "its scales contradicts its settings"),
        ("", lambda data: data[:-1], "its data contradicts its settings"),
        (".quant_map", None, "incomplete or damaged"),
        (".quant_state.bitsandbytes__nf4", lambda text: text[:-5], "incomplete or damaged"),
    ],
)
def test_a_damaged_quantised_file_is_refused(stored_nf4, tmp_path, ending, damage, message):
    tensors, key = load_file(stored_nf4 / "model.safetensors"), f"model.layers.1.mlp.up_proj.weight{ending}"
    original = tensors.pop(key)
    save_file(tensors | ({key: damage(original)} if damage else {}), tmp_path / "model.safetensors")
    with pytest.raises(sw.ConfigError, match=rf"layers\.1\.mlp\.up_proj\.weight.*{message}"):
        piped(on_meta(stored_nf4), weights=tmp_path)


@pytest.mark.parametrize(
    "options",
    [{"copy": False}, {"tensor_parallel": 2}, {"shard": "parameters", "replicas": 2}, {"compile": True}],
    ids=str,
)
def test_options_that_cannot_work_are_refused(base, options):
    with pytest.raises(sw.ConfigError, match=rf"q_proj\.weight \(\w+\) cannot be used with {next(iter(options))}"):
        piped(loaded(base, "torchao"), **options)


def test_a_search_for_outliers_keeps_the_batch_whole():
    torch.set_default_dtype(torch.float32)
    quantized = bnb.nn.Linear8bitLt(8, 8, has_fp16_weights=False, threshold=6.0).to("cpu").requires_grad_(False)
    model, x, y = nn.Sequential(nn.Linear(8, 8), quantized, nn.Linear(8, 8)), torch.randn(64, 8), torch.randn(64, 8)
    x[37] *= 50
    with pipeline(model) as pipe, pytest.warns(UserWarning, match="one microbatch.* 1 looks for outliers"):
        assert_matches(pipe, model, nn.functional.mse_loss(model(x), y), x, target=y)
    with pipeline(model, microbatches=4) as pipe:
        by_microbatch = torch.cat([model(part) for part in x.chunk(4)])
        assert pipe.forward_backward(x, target=y).loss == pytest.approx(nn.functional.mse_loss(by_microbatch, y).item())


def test_a_checkpoint_without_scales_still_loads(base, tmp_path):
    """Earlier releases took such a weight for a plain tensor, and left its scales to the model."""
    model = with_lora(loaded(base, "nf4"))
    plain = with_lora(loaded(base))
    for name, weight in model.named_parameters():
        plain.get_parameter(name).data = weight.data.clone()
    with piped(plain) as pipe:
        pipe.save(tmp_path)
    other = with_lora(loaded(base, "nf4"))
    for weight in other.parameters():
        weight.data.zero_()
    with piped(other) as pipe:
        pipe.load(tmp_path)
        assert_same_bits(pipe.state_dict(), model.state_dict())


def test_an_estimate_counts_the_bytes_and_the_arithmetic(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32, "num_hidden_layers": 2}
    hf.LlamaConfig(vocab_size=64, **sizes).save_pretrained(tmp_path)
    with torch.device("meta"):
        plain = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(tmp_path), dtype=torch.float32)
        models = [with_lora(model, random=False) for model in (on_meta(tmp_path, "nf4"), plain)]
    ids = torch.zeros(2, 2048, dtype=torch.long)
    options = {"ranks": 2, "hardware": "H100", "schedule": "1f1b", "microbatches": 2, "split": "uniform"}
    small, large = (sw.make_plan(model, {"input_ids": ids, "labels": ids}, **options) for model in models)
    name = "base_model.model.model.layers.0.mlp.up_proj.base_layer.weight"
    size = next(unit.tensors[name] for unit in small.units if name in unit.tensors)
    assert 8 * size.bytes / size.parameters == pytest.approx(4 + 8 / 64 + 32 / 64 / 256, abs=1e-3)
    assert small.predicted.seconds == pytest.approx(large.predicted.seconds, rel=0.1)


class Opaque(torch.Tensor):
    """It wraps a tensor, and does not say which."""

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return cls(function(args[0].inner, *args[1:], **kwargs or {}))


def test_tensors_that_cannot_be_moved_are_refused_by_name(base):
    layers = mlp(2)
    layers[1][0].weight = nn.Parameter(Opaque(torch.randn(6, 6)), requires_grad=False)
    with pytest.raises(sw.ConfigError, match=r"1\.0\.weight, since it is a Opaque, which does not list"):
        pipeline(layers)
    with pytest.raises(sw.ConfigError, match=r"sw\.Lazy cannot build the quantised 1\.weight"):
        pipeline([nn.Linear(64, 64), sw.Lazy(lambda: bnb.nn.Linear4bit(64, 64))])
    model = loaded(base, "torchao")
    model.model.layers[1].mlp.up_proj.weight.requires_grad_()
    with pytest.raises(sw.ConfigError, match=r"up_proj\.weight, since it is a \w+, which works only as a frozen"):
        piped(model)
    model = loaded(base, "nf4")
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(sw.ConfigError, match=r"up_proj\.weight, since it has been rearranged"):
        piped(model)
