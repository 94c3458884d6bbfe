"""Any architecture of transformers at a tiny size, two batches for it, and the plain model as their oracle."""

import copy
import inspect
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.models.auto import modeling_auto as auto

import stagewise as sw

MICROBATCHES, LAYERS, WIDTH, VOCABULARY, MOST_PARAMETERS = 2, 3, 32, 128, 5_000_000
SHAPES = [(4, 12), (5, 8)]  # rows and length; five rows make unequal microbatches
# In order of preference: BART and BERT have causal heads too, but are not known for them.
HEADS = {
    "seq2seq": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech-seq2seq": auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "image-text": auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "ctc": auto.MODEL_FOR_CTC_MAPPING_NAMES,
    "masked": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "audio": auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
    "base": auto.MODEL_MAPPING_NAMES,
}
DEPTH = r"(.*_)?(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth|layers|num_blocks"
# The first pattern that matches a whole field name gives its largest value.
SIZES = {
    DEPTH: LAYERS,
    r".*vocab_size.*": VOCABULARY,
    r".*(key_value|kv)_heads": 2,
    r"(.*_)?(n|num)_(.*_)?heads?|.*attention_heads": 4,
    r"qk_head_dim": 16,
    r".*head_(dim|size)|d_kv|d_head|dim_head|kv_channels|attention_head_dim": 8,
    r"rotary_dim": 4,
    r".*(intermediate|ffn|ffn_hidden|ff|mlp|feedforward|feed_forward|inner)_(size|dim).*|d_ff|dff|[dn]_inner": 48,
    r".*(hidden|embed|embedding|embeddings|emb|model|projection|proj|output)_(size|dim|dims).*": WIDTH,
    r"d_model|n_embd|d_embed|dim|width|lru_width": WIDTH,
    r".*lora_rank|.*state_(size|dim)|.*d_state|.*chunk_size|time_step_rank|mamba_dt_rank": 8,
    r".*experts_per_tok.*|moe_top_?k|moe_k|top_k_experts|num_selected_experts": 2,
    r".*shared_experts|n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r".*experts|zero_expert_num": 4,
    r"num_conv_pos_embeddings|num_conv_pos_embedding_groups|num_query_tokens|mm_tokens_per_image": 4,
    r"max_position_embeddings|n_positions": 512,
    r"sliding_window": 6,
}
RANDOM = r".*(drop|jitter|stochastic_depth|mask_time_prob|mask_feature_prob|spec_augment).*"
AUDIO = {"conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (6, 3), "num_feat_extract_layers": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 1}
MROPE = r"(glm(4v|_image|_ocr)|qwen2(_5)?_(vl|omni)|qwen3_vl|paddleocr).*text"
ROPE = {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
# By the model type of a config or a sub-config.
OVERRIDES = {
    "audio-spectrogram-transformer": {"max_length": 36, "num_mel_bins": 26},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "bit": {"embedding_size": 8, "num_groups": 2},
    "dinov3_vit": {"pos_embed_rescale": None},
    "dots1": {"n_shared_experts": 1},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "esm": {"vocab_size": VOCABULARY},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention", "mamba"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "led": {"attention_window": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "longformer": {"attention_window": 4},
    "mamba2": {"num_heads": 8},
    "mobilenet_v1": {"depth_multiplier": 0.25, "image_size": 64},
    "mobilenet_v2": {"depth_multiplier": 0.25, "image_size": 64},
    "mobilevitv2": {"width_multiplier": 0.25, "image_size": 128},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS, "is_decoder": True},
    "resnet": {"embedding_size": 8},
    "speech_to_text": {"conv_channels": 16, "max_source_positions": 64},
    "swin": {"window_size": 2},
    "swinv2": {"window_size": 2},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "whisper": {"max_source_positions": 16, "num_mel_bins": 8},
    "xmod": {"default_language": "en_XX"},
    "yolos": {"image_size": [64, 64]},
}


class NotBuildable(Exception):
    """The plain model does not run at a small size, so there is nothing to compare with."""


class Mismatch(AssertionError):
    pass


def model_types():
    return sorted({name for mapping in HEADS.values() for name in mapping})


def _small_fields(config):
    fields = {key: value for key, value in vars(config).items() if not key.startswith("_")}
    depths = {value for key, value in fields.items() if re.fullmatch(DEPTH, key) and type(value) is int}
    if "depths" in fields:  # there, the number of layers is the number of stages
        depths, fields = set(), {key: value for key, value in fields.items() if not re.fullmatch(DEPTH, key)}
    small, special = {}, itertools.count(3)
    for key, value in fields.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            small[key] = _shrink(value)
        elif re.fullmatch(RANDOM, key) and isinstance(value, int | float):
            small[key] = type(value)(0)
        elif re.fullmatch(r".*(token_id|token_index|pad_index)", key):
            if type(value) is int and value >= 20:
                small[key] = next(special)
            elif isinstance(value, list) or (value is None and re.match("pad|decoder_start", key)):
                small[key] = 0 if key.startswith("pad") else 2
        elif type(value) is int and size and value > 0:
            small[key] = LAYERS if re.fullmatch(DEPTH, key) else min(value, size)
        elif value is None and re.fullmatch(r"head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts", key):
            small[key] = size
        elif isinstance(value, list | tuple) and value:
            if key == "depths":
                small[key] = [1] * len(value)
            elif key in ("hidden_sizes", "embed_dims"):
                small[key] = [16 * (stage + 1) for stage in range(len(value))]
            elif size and "head" in key and all(type(item) is int for item in value):
                small[key] = [2] * (LAYERS if len(value) in depths else len(value))
            elif len(value) in depths and len(value) > LAYERS:
                # Keep every kind of layer, if there is room.
                rare = [item for item in value if item not in value[:LAYERS] and isinstance(item, str)]
                small[key] = [*value[: LAYERS - 1], rare[0] if rare else value[LAYERS - 1]]
        elif key == "rope_parameters" and value and ("mrope_section" in value or re.match(MROPE, config.model_type)):
            small[key] = value | ROPE
    heads = fields.get("num_attention_heads")
    if heads and (fields.get("num_key_value_heads") == heads or "kv_lora_rank" in fields):
        small["num_key_value_heads"] = small.get("num_attention_heads", heads)
    patch, image = fields.get("patch_size"), fields.get("image_size")
    if type(image) is int:
        small["image_size"] = min(image, 4 * patch if type(patch) is int and "depths" not in fields else 64)
    if "conv_stride" in fields and "conv_dim" in fields:
        small |= AUDIO
    # A large coefficient, so that a lost balance loss is far outside the tolerance.
    wanted = {"output_router_logits": True, "router_aux_loss_coef": 0.1, "use_cache": False}
    small |= {key: value for key, value in wanted.items() if key in fields}
    if "vision_feature_layer" in fields and type(fields["vision_feature_layer"]) is int:
        small["vision_feature_layer"] = max(-2, min(fields["vision_feature_layer"], -1))
    return small | OVERRIDES.get(config.model_type, {})


def _shrink(config):
    """Set the fields in place, since constructors disagree about how sub-configs are given."""
    fields = _small_fields(config)
    for key, value in fields.items():
        if not isinstance(getattr(type(config), key, None), property):
            vars(config)[config.attribute_map.get(key, key)] = value
    return config


def _configs(name):
    """Through the constructor first, which derives the dependent fields again."""
    kind = transformers.CONFIG_MAPPING[name]

    def constructed():
        fields = _small_fields(kind())
        taken = inspect.signature(kind.__init__).parameters
        fields = {key: value for key, value in fields.items() if key in taken}
        return kind(**{key: value.to_dict() if hasattr(value, "to_dict") else value for key, value in fields.items()})

    return [constructed, lambda: _shrink(kind())]


def _model(architecture, config, dtype):
    # Grouped matrix products have no float64.
    config._experts_implementation = "eager"
    # Checkpoints set these, but not every default config does.
    if config.is_encoder_decoder:
        for key in ("decoder_start_token_id", "pad_token_id"):
            if getattr(config, key, None) is None:
                setattr(config, key, 0)
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in architecture(copy.deepcopy(config)).parameters())
    if count > MOST_PARAMETERS:
        raise NotBuildable(f"{count:,} parameters")
    model = architecture(config).to(dtype).train()
    with torch.no_grad():
        for parameter in model.parameters():
            # Gates and scales that start at zero would hide whole branches from the gradients.
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
    for module in model.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.p = 0.0
    return model


def _mask(rows, length):
    """The later rows are the shorter, so that the microbatches differ in their valid labels."""
    return torch.arange(length) < (length - torch.tensor([0, 1, 4, 3, 5])[:rows, None])


def _text(config, rows, length, images=0):
    text, mask = config.get_text_config(), _mask(rows, length)
    most = min(getattr(text, "vocab_size", None) or VOCABULARY, 100)
    tokens = torch.randint(min(20, most // 2), most, (rows, length))
    ids, labels = tokens.masked_fill(~mask, getattr(text, "pad_token_id", None) or 0), tokens.masked_fill(~mask, -100)
    if images:
        slots = torch.full((rows, images), config.image_token_id)
        ids, labels = torch.cat([slots, ids], 1), torch.cat([torch.full_like(slots, -100), labels], 1)
        mask = torch.cat([torch.ones_like(slots, dtype=torch.bool), mask], 1)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def _pixels(config, rows):
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or 64
    size = (size, size) if isinstance(size, int) else size
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    return torch.randn(rows, *frames, getattr(vision, "num_channels", 3), *size)


def _images(model, rows):
    pixels, taken = _pixels(model.config, rows).to(model.dtype), inspect.signature(model.forward).parameters
    if "image_grid_thw" in taken:  # the patches of all rows lie end to end
        vision = model.config.vision_config
        width = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        return {"pixel_values": torch.randn(rows * 16, width), "image_grid_thw": torch.tensor([[1, 4, 4]] * rows)}
    pixtral = getattr(model.config, "vision_config", model.config).model_type == "pixtral"
    sizes = {"image_sizes": torch.tensor([pixels.shape[-2:]] * rows)} if pixtral else {}
    # These take several images for each row.
    return {"pixel_values": pixels[:, None] if "pixel_attention_mask" in taken else pixels, **sizes}


@torch.no_grad()
def _image_tokens(model):
    """How many tokens stand for one image."""
    model = copy.deepcopy(model)
    owner = model if hasattr(model, "get_image_features") else model.base_model
    taken = inspect.signature(owner.get_image_features).parameters
    features = owner.get_image_features(**{key: value for key, value in _images(model, 1).items() if key in taken})
    features = getattr(features, "pooler_output", features)
    features = features if torch.is_tensor(features) else features[0]
    return features.numel() // features.shape[-1]


def _sound(model, rows, length):
    config = getattr(model.config, "encoder_config", None) or model.config
    if hasattr(config, "max_length") and hasattr(config, "num_mel_bins"):
        return {"input_values": torch.randn(rows, config.max_length, config.num_mel_bins)}
    if model.main_input_name == "input_values":
        mask = _mask(rows, length).repeat_interleave(40 if hasattr(config, "conv_dim") else 400, 1)
        return {"input_values": torch.randn(mask.shape) * mask, "attention_mask": mask.long()}
    if config.model_type == "whisper":
        return {"input_features": torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions)}
    names = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
    width = next((getattr(config, name) for name in names if hasattr(config, name)), 80)
    mask = _mask(rows, length).repeat_interleave(16, 1)
    return {"input_features": torch.randn(*mask.shape, width), "attention_mask": mask.long()}


def _batch(model, head, rows, length, images):
    config, taken = model.config, inspect.signature(model.forward).parameters
    if model.main_input_name in ("input_values", "input_features"):
        batch = _sound(model, rows, length)
    elif "input_ids" not in taken:
        batch = {"pixel_values": _pixels(config, rows)}
    else:
        slots = _image_tokens(model) if images and getattr(config, "image_token_id", None) is not None else 0
        batch = _text(config, rows, length, slots) | (_images(model, rows) if images else {})
        for key in taken.keys() & {"token_type_ids", "mm_token_type_ids"} if slots else ():
            batch[key] = (batch["input_ids"] == config.image_token_id).long()
    if head in ("image", "audio"):
        batch["labels"] = torch.arange(rows) % config.num_labels
    elif head in ("seq2seq", "speech-seq2seq", "ctc") and (config.is_encoder_decoder or head == "ctc"):
        batch["labels"] = _text(config, rows, length - 1)["labels"]
    elif head == "masked":
        batch["labels"][:, 1::3] = -100
    elif head == "base":
        batch.pop("labels", None)
        if "decoder_input_ids" in taken:
            batch["decoder_input_ids"] = _text(config, rows, length - 1)["input_ids"]
        if "return_loss" in taken:
            batch["return_loss"] = True
    if "attention_mask" not in taken:
        batch.pop("attention_mask", None)
    floats = {key for key, value in batch.items() if torch.is_tensor(value) and value.is_floating_point()}
    return {key: value.to(model.dtype) if key in floats else value for key, value in batch.items()}


def generic_loss(output, target=None):
    """A mean over rows. Not of squares, which would be constant after a normalisation."""
    values = [output] if torch.is_tensor(output) else output.values() if hasattr(output, "values") else output
    first = next(value for value in values if torch.is_tensor(value) and value.is_floating_point())
    return (first + 0.5).sin().mean()


class _Observer(TorchFunctionMode):
    """Notices batch norm in train mode, and anything that carries a gradient and is computed in less than float64."""

    batch_norm = False
    reduced = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.nn.functional.batch_norm:
            self.batch_norm |= kwargs["training"]
        if isinstance(result, torch.Tensor) and result.dtype in (torch.float32, torch.complex64):
            self.reduced |= result.requires_grad
        return result


@dataclass
class Outcome:
    loss: float
    gradients: dict[str, torch.Tensor]


@dataclass
class Case:
    model: torch.nn.Module
    head: str
    batches: list[dict]
    loss_fn: Callable | None
    expected: list[Outcome]
    """The plain model's results on each whole batch, unless it has batch norm."""
    batch_norm: bool
    """Whether batch norm runs in train mode. It sees one microbatch at a time, so a loop over them is the reference."""
    float32: bool
    """Whether the model computes in float32 anywhere, as most do for the softmax or the loss."""
    passed_over: str = ""
    """Why the preferred head or inputs did not run, if they did not."""


def difference(got, expected, float32):
    """How two outcomes differ, or nothing. Each gradient is judged against its own largest element."""
    relative, floor = (5e-5, 5e-7) if float32 else (1e-9, 1e-11)
    if not abs(got.loss - expected.loss) <= (2e-6 if float32 else 1e-10) * max(abs(expected.loss), 1):
        return f"the loss is {got.loss!r}, not {expected.loss!r}"
    if odd := got.gradients.keys() ^ expected.gradients.keys():
        return f"{len(odd)} gradients, such as {min(odd)}, are {'extra' if min(odd) in got.gradients else 'absent'}"
    sizes = {name: value.abs().max().item() for name, value in expected.gradients.items() if value.numel()}
    # Some gradients, such as a key bias's, are zero but for rounding.
    floor *= max(sizes.values())
    for name, size in sizes.items():
        error = (got.gradients[name].to_dense() - expected.gradients[name]).abs().max().item()
        if not error <= relative * size + floor:
            return f"the gradient of {name}, of size {size:.3g}, is off by {error:.3g}"
    return ""


def _loss(model, batch, loss_fn):
    output = model(**copy.deepcopy(batch))
    return loss_fn(output, None) if loss_fn else output.loss


def _outcome(model, batch, loss_fn):
    model.zero_grad()
    loss = _loss(model, batch, loss_fn)
    loss.backward()
    found = {name: value.grad.to_dense() for name, value in model.named_parameters() if value.grad is not None}
    model.zero_grad()
    if not all(value.isfinite().all() for value in (loss, *found.values())):
        raise NotBuildable("the plain loss or a gradient is not finite")
    return Outcome(loss.item(), found)


def _microbatch(batch, index):
    rows = len(next(iter(batch.values())))

    def cut(tensor):
        return tensor.unflatten(0, (rows, -1)).tensor_split(MICROBATCHES)[index].flatten(0, 1)

    return {key: cut(value) if torch.is_tensor(value) else value for key, value in batch.items()}


def _weights(model, head, parts):
    labels = [part.get("labels") for part in parts]
    if head == "ctc" and model.config.ctc_loss_reduction == "sum":
        return [1.0] * len(parts)
    if head == "ctc" or labels[0] is None:
        sizes = [len(next(iter(part.values()))) for part in parts]
    else:
        shifted = labels[0].ndim > 1 and _shifts(model, parts[0])
        sizes = [(part[..., int(shifted) :] != -100).sum().item() for part in labels]
    return [size / sum(sizes) for size in sizes]


@torch.no_grad()
def _shifts(model, batch):
    """Whether the first label is left out of the loss. Not every causal head shifts, so ask the model."""
    losses = []
    for label in (5, 6):
        labels = batch["labels"].clone()
        labels[:, 0] = label
        losses.append(_loss(model, batch | {"labels": labels}, None).item())
    return losses[0] == losses[1]


def _looped(model, head, batch, loss_fn):
    """Gradient accumulation over the microbatches, weighted so that the loss is the whole batch's mean."""
    parts = [_microbatch(batch, index) for index in range(MICROBATCHES)]
    total = Outcome(0.0, {})
    for part, weight in zip(parts, _weights(copy.deepcopy(model), head, parts), strict=True):
        outcome = _outcome(model, part, loss_fn)
        total.loss += weight * outcome.loss
        for name, gradient in outcome.gradients.items():
            total.gradients[name] = total.gradients.get(name, 0) + weight * gradient
    return total


def _case(model, head, images):
    batches = [_batch(model, head, rows, length, images) for rows, length in SHAPES]
    loss_fn = generic_loss if head == "base" and "return_loss" not in batches[0] else None
    with _Observer() as observer:
        first = _loss(copy.deepcopy(model), batches[0], loss_fn).item()
    if first != _loss(copy.deepcopy(model), batches[0], loss_fn).item():
        raise NotBuildable("the plain model is random even without dropout")
    # The reference is a copy, in case the forward changes a buffer.
    reference = copy.deepcopy(model)
    if observer.batch_norm:
        expected = [_looped(reference, head, batch, loss_fn) for batch in batches]
    else:
        expected = [_outcome(reference, batch, loss_fn) for batch in batches]
    return Case(model, head, batches, loss_fn, expected, observer.batch_norm, observer.reduced)


def build(name, head=None):
    """The first way of building `name` in which the plain model trains. No pipeline has a say in that."""
    errors, default = [], torch.get_default_dtype()
    for kind in [head] if head else [kind for kind, mapping in HEADS.items() if name in mapping]:
        found = HEADS[kind][name]
        try:
            architecture = getattr(transformers, found if isinstance(found, str) else found[0])
            taken = inspect.signature(architecture.forward).parameters
        except (AttributeError, ImportError) as error:
            errors.append(error)
            continue
        # A vision-language model whose images need a layout of their own still runs on text.
        for images in (True, False) if {"input_ids", "pixel_values"} <= taken.keys() else (False,):
            for config, dtype in itertools.product(_configs(name), (torch.float64, torch.float32)):
                if dtype == torch.float32 and not re.search(
                    "double|float|dtype|finite", str(errors[-1]), re.IGNORECASE
                ):
                    continue
                torch.manual_seed(0)
                torch.set_default_dtype(dtype)
                try:
                    case = _case(_model(architecture, config(), dtype), kind, images)
                    case.passed_over = repr(errors[0])[:200] if errors else ""
                    return case
                except Exception as error:
                    errors.append(error)
                finally:
                    torch.set_default_dtype(default)
    raise NotBuildable(f"{type(errors[0]).__name__}: {errors[0]}") from errors[0]


def compare(case, **options):
    """Raise `Mismatch` unless the pipeline gives the plain loss and every plain gradient, on both batches."""
    defaults = {"ranks": 3, "launch": "inline", "device": "cpu", "split": "uniform", "schedule": "1f1b"}
    default = torch.get_default_dtype()
    torch.set_default_dtype(case.model.dtype)
    try:
        with sw.Pipeline(case.model, microbatches=MICROBATCHES, loss_fn=case.loss_fn, **defaults | options) as pipe:
            for index, (batch, expected) in enumerate(zip(case.batches, case.expected, strict=True)):
                pipe.zero_grad()
                loss = pipe.forward_backward(**copy.deepcopy(batch)).loss
                if why := difference(Outcome(loss, pipe.gradients()), expected, case.float32):
                    raise Mismatch(f"In batch {index}, {why}.")
    finally:
        torch.set_default_dtype(default)
