"""The options that several subcommands share, and their translation into arguments of the public API."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

import stagewise as sw
from stagewise.cli.terminal import in_job

# These are the titles of the panels in --help.
DATA = "Data"
PIPELINE = "Pipeline"
RECIPE = "Optimizer"

_REMEDIES = {
    "No plan fits": (
        "--memory-limit, --ranks, --shard, --microbatches, --batch-size, --max-length, --quantize or --lora"
    ),
    "each rank updates at its own time": "--lora, or another --schedule",
}
"""For a phrase in one of the library's errors, the flags with which the command's user can avoid that error."""


class Precisions(enum.StrEnum):
    """The values of --precision."""

    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


class Quantizations(enum.StrEnum):
    """The values of --quantize."""

    nf4 = "nf4"


class Decays(enum.StrEnum):
    """The values of --decay."""

    none = "none"
    linear = "linear"
    cosine = "cosine"


class Shards(enum.StrEnum):
    """The values of --shard, which are ZeRO's stages 1, 2 and 3."""

    optimizer = "optimizer"
    gradients = "gradients"
    parameters = "parameters"


def count(help: str, default: str | bool = True, panel: str | None = None, least: int = 1) -> Any:
    """Declare an integer option. `default` is how the help describes its default, or True to show the value."""
    return Option(min=least, metavar="N", help=help, show_default=default, rich_help_panel=panel)


def _choice(help: str, default: str | bool = True) -> Any:
    return Option(help=help, show_default=default, case_sensitive=False, rich_help_panel=PIPELINE)


Model = Annotated[
    str, Argument(metavar="MODEL", help="A causal language model: its name on Hugging Face, or a folder.")
]
MaxLength = Annotated[int | None, count("Tokens in a row.", "1024, or the model's limit", least=2)]
Lora = Annotated[bool, Option("--lora", help="Train a LoRA adapter, and not the model. Any --lora-* flag implies it.")]
LoraRank = Annotated[int | None, count("The adapter's rank.", "16")]
LoraTargets = Annotated[
    list[str] | None,
    Option(metavar="NAMES", help="The layers to adapt, as in q_proj,v_proj.", show_default="every linear layer"),
]
Quantize = Annotated[
    Quantizations | None,
    Option(help="Hold the linear layers in 4 bits. For training, it implies --lora.", case_sensitive=False),
]
Ranks = Annotated[int | None, count("Depth of the pipeline.", "the job's processes, else the GPUs, else 2", PIPELINE)]
Replicas = Annotated[int, count("Pipelines that share each batch.", panel=PIPELINE)]
TensorParallel = Annotated[int, count("Devices that share each layer.", panel=PIPELINE)]
ExpertParallel = Annotated[int, count("Replicas that divide a mixture's experts.", panel=PIPELINE)]
Microbatches = Annotated[int | None, count("Parts of a replica's batch.", "4 for each rank", PIPELINE)]
Shard = Annotated[Shards | None, _choice("What the replicas shard, as in ZeRO 1 to 3.")]
Precision = Annotated[
    Precisions | None, _choice("Precision of the arithmetic.", "bf16 on GPUs that have it, else fp32")
]
Schedule = Annotated[str, Option(metavar="NAME", help="Such as 1f1b or zb_v.", rich_help_panel=PIPELINE)]
MemoryLimit = Annotated[
    str | None,
    Option(metavar="SIZE", help="For each device, as in 80GiB.", show_default="its memory", rich_help_panel=PIPELINE),
]


def names_in(values: list[str] | None) -> list[str]:
    """Return the names that an option has been given, whether repeatedly or with commas, in order and each once."""
    return sorted({name for value in values or () for name in value.replace(",", " ").split()})


def lora_targets(values: list[str] | None) -> str | None:
    """Return --lora-targets as a recipe has it, which is None for the default."""
    joined = ",".join(names_in(values))
    return None if joined in ("", "all-linear") else joined


def layout(
    ranks: int | None,
    replicas: int,
    tensor_parallel: int,
    expert_parallel: int,
    shard: Shards | None,
    microbatches: int | None,
    schedule: str,
    memory_limit: str | None,
) -> dict[str, Any]:
    """Return these options as keywords for `sw.Pipeline` or `sw.make_plan`, without those that were left out."""
    sw.make_schedule(schedule.lower(), 1, 1)  # This refuses a wrong name before any weights are downloaded.
    keywords = {
        "ranks": ranks,
        "replicas": replicas if replicas > 1 else None,
        "tensor_parallel": tensor_parallel if tensor_parallel > 1 else None,
        "expert_parallel": expert_parallel if expert_parallel > 1 else None,
        "shard": shard.value if shard else None,
        "microbatches": microbatches,
        "schedule": schedule.lower(),
        "memory_limit": memory_limit,
    }
    return {name: value for name, value in keywords.items() if value is not None}


@contextlib.contextmanager
def advice_as_flags() -> Iterator[None]:
    """Add the command's flags to the library's errors, whose advice names arguments that the command may not have."""
    try:
        yield
    except sw.ConfigError as error:
        for phrase, flags in _REMEDIES.items():
            if phrase in str(error):
                raise sw.ConfigError(f"{error} In this command: {flags}.") from None
        raise


def launch_for(layout: dict[str, Any]) -> str:
    """Return the pipeline's `launch`. Outside a job, a single worker runs inline, since it needs no second process."""
    one_worker = layout.get("ranks") == 1 and not layout.keys() & {"replicas", "tensor_parallel"}
    return "inline" if one_worker and not in_job() else "auto"
