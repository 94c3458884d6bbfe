"""Cut the batches of transformers' processors and collators, in which dimension 0 is not always the rows.

- The images or videos of all rows lie end to end, in the order of their placeholder tokens in `input_ids`.
- Multimodal rotary positions have the shape [3, rows, length], or [4, rows, length] with the text's positions first.
- `DataCollatorWithFlattening` puts all documents into one sequence. Whether a model keeps them apart depends on its
  attention, on `use_cache` and on its other layers, so only a trial on the model can confirm that cut.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.batch.arguments import has_dimensions
from stagewise.batch.cuts import FLATTENED, MEDIA, WHOLE, Cut, Kind
from stagewise.batch.tree import Node, Tree, is_unwrapped
from stagewise.errors import ConfigError


class _Medium(NamedTuple):
    """The names of the arguments and of the config field that describe images, or videos."""

    token: str
    """The field of the config that has the placeholder token."""
    pixels: tuple[str, ...]
    grid: str
    """The argument that says how many patches each image has. If it is passed, the pixels are patches."""
    per_image: tuple[str, ...]
    """Further arguments, which have an entry for each image."""


_MEDIA: dict[Kind, _Medium] = {
    "images": _Medium(
        "image_token_id",
        ("pixel_values", "pixel_values_images"),
        "image_grid_thw",
        (
            "image_sizes",
            "spatial_shapes",
            "pixel_attention_mask",
            "pixel_mask",
            "image_position_ids",
            "image_merge_sizes",
        ),
    ),
    "videos": _Medium(
        "video_token_id",
        ("pixel_values_videos",),
        "video_grid_thw",
        ("second_per_grid_ts", "image_sizes_videos", "video_position_ids", "video_merge_sizes"),
    ),
}
MEDIA_KEYWORDS = frozenset(
    name for medium in _MEDIA.values() for name in (*medium.pixels, medium.grid, *medium.per_image)
)
_BOUNDARIES: dict[str, Kind] = {
    "cu_seq_lens_q": "cu_seq_lens",
    "cu_seq_lens_k": "cu_seq_lens",
    "max_length_q": "max_length",
    "max_length_k": "max_length",
    "seq_idx": "seq_idx",
}
_IGNORED_LABEL = -100


def conventions(tree: Tree, model: nn.Module | None) -> list[dict[str, Cut]]:
    """Return the cuts, by argument name, that transformers' conventions call for.

    The list has one set of cuts, or two for a flattened batch. The first of two cuts between the documents, and the
    second treats the whole sequence as one row.
    """
    named = _by_keyword(tree)
    cuts = _position_cuts(named) | _media_cuts(named, model, None)
    for keyword in ("cu_seq_lens_q", "cu_seq_lens_k"):
        if is_unwrapped(named.get(keyword)) and _token_shape(named)[:1] == (1,):
            cuts[named[keyword].name] = WHOLE
    if documents := _documents(named):
        return [_flattened_cuts(tree, documents[-1]) | _media_cuts(named, model, documents), cuts]
    return [cuts]


class Layout:
    """Finds each row's entries in the arguments that are cut by image, by video or by document."""

    def __init__(self, tree: Tree, cuts: dict[str, Cut], model: nn.Module | None) -> None:
        kinds = {cut.kind for cut in cuts.values()}
        named = _by_keyword(tree)
        self.documents: list[int] | None = None
        """The offset of each document and the end of the last one, or None if the batch is not flattened."""
        self._offsets: dict[str, list[int]] = {}
        if kinds.intersection(FLATTENED):
            self.documents = _documents(named)
            if self.documents is None:
                raise ConfigError(
                    "The batch does not show where its documents begin. Give it already cut in sw.Microbatches."
                )
        for kind in kinds.intersection(MEDIA):
            self._offsets |= _media_offsets(named, _MEDIA[kind], model, self.documents)

    def take(self, node: Node, cut: Cut, rows: Sequence[int]) -> Any:
        """Return the argument as a collator would have made it for these rows."""
        value = node.value
        if cut.kind in MEDIA:
            if node.name not in self._offsets:
                raise ConfigError(
                    f"The {cut.kind} in {node.name} do not match the placeholder tokens in input_ids. "
                    "Pass both as the processor made them, or give the batch already cut in sw.Microbatches."
                )
            taken = _spans(value, 0, self._offsets[node.name], rows)
            # A vision tower cannot run on no images, and a processor leaves the argument out.
            return taken if len(taken) else None
        assert self.documents is not None
        if cut.kind == "tokens":
            return _spans(value, cut.dim, self.documents, rows)
        return _boundaries(cut, value, [self.documents[row + 1] - self.documents[row] for row in rows])


def joined_boundaries(cut: Cut, values: list[Any]) -> Any:
    """Join the microbatches' `cu_seq_lens`, `max_length` or `seq_idx`."""
    if cut.kind == "max_length":
        return max(values)
    lengths = []
    for value in values:
        if cut.kind == "cu_seq_lens":
            lengths += value.diff().tolist()
        else:
            lengths += value.unique_consecutive(return_counts=True)[1].tolist()
    return _boundaries(cut, values[0], lengths)


def _by_keyword(tree: Tree) -> dict[str, Node]:
    """Return the arguments that are not None, by keyword. A keyword that occurs twice is ambiguous and is left out."""
    named: dict[str, Node] = {}
    repeated = set()
    for node in tree.nodes:
        if node.keyword and node.value is not None:
            if node.keyword in named:
                repeated.add(node.keyword)
            named[node.keyword] = node
    if "input_ids" not in named and tree.args and tree.args[0].is_tensor:
        first = tree.args[0].value
        if first.ndim == 2 and not first.is_floating_point():
            named["input_ids"] = tree.args[0]
    return {keyword: node for keyword, node in named.items() if keyword not in repeated}


def _token_shape(named: dict[str, Node]) -> tuple[int, ...]:
    """Return the number of rows and the length of the text input, or () if there is none."""
    for keyword, ndim in (("input_ids", 2), ("inputs_embeds", 3)):
        node = named.get(keyword)
        if node and node.is_tensor and node.value.ndim == ndim:
            return tuple(node.value.shape[:2])
    return ()


def _position_cuts(named: dict[str, Node]) -> dict[str, Cut]:
    """Cut multimodal rotary `position_ids` along dimension 1."""
    node = named.get("position_ids")
    if node is None or node.wrapper_cut or not node.is_tensor:
        return {}
    shape = tuple(node.value.shape)
    if len(shape) == 3 and shape[0] in (3, 4) and shape[1:] == _token_shape(named):
        return {node.name: Cut("rows", 1)}
    return {}


def _spans(value: Any, dim: int, offsets: list[int], rows: Sequence[int]) -> Any:
    """Return the entries of a tensor or list that belong to these rows. Row i has `offsets[i]:offsets[i + 1]`."""
    if isinstance(value, Tensor) and isinstance(rows, range) and rows.step == 1:
        return value.narrow(dim, offsets[rows.start], offsets[rows.stop] - offsets[rows.start])
    indices = [index for row in rows for index in range(offsets[row], offsets[row + 1])]
    if isinstance(value, Tensor):
        return value.index_select(dim, torch.tensor(indices, dtype=torch.long, device=value.device))
    return [value[index] for index in indices]


def _offsets(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes)]


# Flattened documents


def _documents(named: dict[str, Node]) -> list[int] | None:
    """Return the offset of each document and the end of the last one, or None if the batch is not flattened."""
    shape = _token_shape(named)
    if not shape or shape[0] != 1 or not shape[1] or "attention_mask" in named:
        return None
    for keyword in ("input_ids", "inputs_embeds", "labels", "position_ids", *_BOUNDARIES):
        if keyword in named and not is_unwrapped(named[keyword]):
            return None
    candidates = list(_document_offsets(named, shape[1]))
    if not candidates or any(offsets != candidates[0] for offsets in candidates):
        return None
    documents = candidates[0]
    if documents[:1] != [0] or documents[-1] != shape[1] or documents != sorted(set(documents)):
        return None
    # A causal loss predicts a document's first label from the document before it, which a cut would take away.
    labels = named.get("labels")
    if labels and labels.is_tensor and labels.value.shape == shape:
        first_labels = labels.value[0, documents[1:-1]]
        if (first_labels != _IGNORED_LABEL).any():
            return None
    return documents


def _document_offsets(named: dict[str, Node], length: int) -> Iterator[list[int]]:
    """Yield the documents' offsets according to each argument that shows them."""

    def offsets(begins_anew: Tensor) -> list[int]:
        return [0, *(begins_anew.nonzero().flatten() + 1).tolist(), length]

    for keyword in ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"):
        if keyword not in named or not named[keyword].is_tensor:
            continue
        value = named[keyword].value
        if keyword == "position_ids" and value.shape in ((1, length), (4, 1, length)):
            yield offsets(value.flatten()[:length].diff() != 1)
        elif keyword == "seq_idx" and value.shape == (1, length):
            yield offsets(value[0].diff() != 0)
        elif keyword.startswith("cu_seq_lens"):
            yield value.flatten().tolist()


def _flattened_cuts(tree: Tree, length: int) -> dict[str, Cut]:
    """Return the cuts that divide a flattened sequence of `length` tokens between its documents."""
    cuts = {}
    for node in tree.nodes:
        if node.value is None or node.wrapper_cut or node.keyword in MEDIA_KEYWORDS:
            continue
        if node.keyword in _BOUNDARIES:
            cuts[node.name] = Cut(_BOUNDARIES[node.keyword])
        elif node.is_tensor and node.value.shape[:2] == (1, length):
            cuts[node.name] = Cut("tokens", 1)
        elif node.is_tensor and node.keyword == "position_ids" and node.value.shape[1:] == (1, length):
            cuts[node.name] = Cut("tokens", 2)
    return cuts


def _boundaries(cut: Cut, like: Any, lengths: list[int]) -> Any:
    """Build `max_length`, `cu_seq_lens` or `seq_idx` for documents of these lengths, with the type of `like`."""
    values: Any
    if cut.kind == "max_length":
        values = max(lengths)
    elif cut.kind == "cu_seq_lens":
        values = _offsets(lengths)
    else:
        values = [[index for index, length in enumerate(lengths) for _ in range(length)]]
    if isinstance(like, Tensor):
        return like.new_tensor(values)
    return values


# Images and videos


def _media_cuts(named: dict[str, Node], model: nn.Module | None, documents: list[int] | None) -> dict[str, Cut]:
    """Return the cuts of the image and video arguments that can be matched to placeholder tokens."""
    return {name: Cut(kind) for kind in MEDIA for name in _media_offsets(named, _MEDIA[kind], model, documents)}


def _media_offsets(
    named: dict[str, Node], medium: _Medium, model: nn.Module | None, documents: list[int] | None
) -> dict[str, list[int]]:
    """Return, for each argument of the medium, the offset of each row's entries and the end of the last.

    The result is empty if the entries cannot be matched to placeholder tokens.
    """
    pixels = next((named[keyword] for keyword in medium.pixels if keyword in named), None)
    if pixels is None or "input_ids" not in named:
        return {}
    described = {keyword: named[keyword] for keyword in (medium.grid, *medium.per_image) if keyword in named}
    members = [pixels, *described.values()]
    if not all(is_unwrapped(node) and (node.is_tensor or node.is_list) for node in members):
        return {}
    # Pixels of the shape [rows, images, channels, height, width] are cut by row. Tiles of images look the same, but
    # come with the images' sizes.
    has_sizes = described.keys() & {"image_sizes", "image_grid_thw"}
    if pixels.keyword == "pixel_values" and pixels.is_tensor and pixels.value.ndim > 4 and not has_sizes:
        return {}
    config = _config_with(model, medium.token)
    if config is None:
        return {}
    placeholders = _placeholders(named["input_ids"], getattr(config, medium.token), documents)
    count = len(described.get(medium.grid, pixels).value)
    by_row = _images_by_row(placeholders, count, _token_estimates(described, medium, config))
    # Some processors count each row's images themselves, and tile an image only if it is alone in its row.
    if pixels.keyword == "pixel_values" and is_unwrapped(named.get("batch_num_images")):
        images_per_row = [int(number) for number in named["batch_num_images"].value]
        if len(images_per_row) == len(placeholders) and sum(images_per_row) == count:
            by_row = _offsets(images_per_row)
    if by_row is None:
        return {}
    patches = _offsets([1] * count)
    if medium.grid in described:
        patches = _offsets(_products(described[medium.grid].value))
    offsets = {}
    for node in members:
        if len(node.value) == count:
            offsets[node.name] = by_row
        elif len(node.value) == patches[-1]:
            offsets[node.name] = [patches[image] for image in by_row]
        else:
            return {}
    return offsets


def _config_with(model: nn.Module | None, field: str) -> Any:
    """Return the first config in the model that has this token field. The model may be wrapped, as by PEFT."""
    if model is None:
        return None
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(getattr(config, field, None), int):
            return config
    return None


def _placeholders(input_ids: Node, token: int, documents: list[int] | None) -> list[Tensor]:
    """Return a mask of the placeholder tokens for each row."""
    parts = [input_ids.value]
    if input_ids.is_precut:
        parts = input_ids.value.parts
    if input_ids.wrapper_cut or not all(has_dimensions(part) and part.ndim == 2 for part in parts):
        return []
    masks = [row for part in parts for row in (part == token).cpu()]
    if documents:
        return list(masks[0].tensor_split(documents[1:-1]))
    return masks


def _images_by_row(placeholders: list[Tensor], count: int, estimate: list[int] | None) -> list[int] | None:
    """Return the index of each row's first image, followed by `count`, or None if the tokens do not tell.

    The model fills the placeholders with the images' features in order, and raises an error if their numbers differ. So
    a wrong answer here cannot give a wrong result.
    """
    tokens = [int(mask.sum()) for mask in placeholders]
    if not tokens or any(tokens) != bool(count):
        return None
    if sum(map(bool, tokens)) <= 1:
        return _offsets([count if number else 0 for number in tokens])
    if estimate and (by_row := _in_proportion(tokens, estimate)):
        return by_row
    # Most templates put other tokens between two images, so that each run of placeholders is one image.
    runs = [int(mask[0]) + int((mask[1:] & ~mask[:-1]).sum()) for mask in placeholders]
    if sum(runs) == count:
        return _offsets(runs)
    return _in_proportion(tokens, [1] * count)


def _in_proportion(tokens: list[int], sizes: list[int]) -> list[int] | None:
    """Return the index of each row's first image, assuming that an image has tokens in proportion to its size.

    Return None if a row would then end in the middle of an image.
    """
    total_tokens, total_size = sum(tokens), sum(sizes)
    images = {offset * total_tokens: index for index, offset in enumerate(_offsets(sizes))}
    ends = [offset * total_size for offset in _offsets(tokens)]
    if not all(end in images for end in ends):
        return None
    return [images[end] for end in ends]


def _token_estimates(described: dict[str, Node], medium: _Medium, config: Any) -> list[int] | None:
    """Return numbers in proportion to each image's tokens, if an argument gives the images' sizes."""
    if "image_sizes" in described and getattr(config, "image_grid_pinpoints", None):
        sizes = torch.as_tensor(described["image_sizes"].value, device="cpu").reshape(-1, 2).tolist()
        return [_tiled_tokens(height, width, config) for height, width in sizes]
    for keyword in (medium.grid, "spatial_shapes", "image_sizes"):
        if keyword in described:
            return _products(described[keyword].value)
    return None


def _products(sizes: Any) -> list[int]:
    return [int(torch.as_tensor(size, device="cpu").prod()) for size in sizes]


def _tiled_tokens(height: int, width: int, config: Any) -> int:
    """Count an image's tokens under "anyres" tiling: a thumbnail, the tiles less their padding, and line ends."""
    from transformers.image_processing_utils import select_best_resolution

    vision = config.vision_config
    side = vision.image_size // vision.patch_size
    best_height, best_width = select_best_resolution((height, width), config.image_grid_pinpoints)
    lines = best_height // vision.image_size * side
    columns = best_width // vision.image_size * side
    if width / height > columns / lines:
        lines -= (lines - int(round(height * columns / width, 7))) // 2 * 2
    else:
        columns -= (columns - int(round(width * lines / height, 7))) // 2 * 2
    return side * side + lines * (columns + 1)
