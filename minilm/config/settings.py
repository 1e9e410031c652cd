"""Every setting of a run, declared once: flags, YAML keys and `--help` all follow from these fields."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields, replace
from enum import StrEnum, auto
from fractions import Fraction
from itertools import takewhile
from types import NoneType, UnionType
from typing import Any, Self, get_args, get_origin

from minilm.config.extra import as_extra
from minilm.config.hardware import TARGETS, find_target
from minilm.config.model import ModelConfig, model_config
from minilm.errors import InputError, brief, is_valid_text
from minilm.leaves import INIT_FROM_FLAGS, STAGES

_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)
_SYNONYMS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SECONDS = {"s": 1, "m": 60, "h": 3600}
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_MOST_COUNT, _MOST_FACTOR = 10**18, 1e30  # beyond these, 64-bit integers and float32 would overflow
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a finite number"}


def setting(
    default: Any,
    help: str,
    *,
    least: float = -math.inf,
    above: float = -math.inf,
    most: float = math.inf,
    choices: str = "",
) -> Any:
    metadata = {"help": help, "least": least, "above": above, "most": most, "choices": choices.split()}
    return field(default=default, metadata=metadata)


def size(default: int | None, help: str, least: int = 1) -> Any:
    """Declare a setting that counts along one side of a tensor, or ranks."""
    return setting(default, help, least=least, most=1 << 25)


class Layer(StrEnum):
    """Where a setting got its value. A run takes these in order, and each fills only what is still open."""

    USER = auto()  # a flag, or a keyword in Python
    LLAMA_FACTORY = auto()  # what a file that was written for that tool implies
    FILE = auto()  # `--config`
    PRESET = auto()
    PARENT = auto()  # the run that `--branch_from` names
    STORED = auto()  # what a resumed run took by default when it began
    TASK = auto()
    PRETRAINED = auto()  # the model that `--init_from` names
    DEVICE = auto()
    DERIVED = auto()  # from other settings, the tokenizer or the data


_CHOSEN_BY_THE_USER = (Layer.USER, Layer.LLAMA_FACTORY, Layer.FILE, Layer.PRESET)


@dataclass(kw_only=True)
class Config:
    """The settings of a run. Those left as None follow from the others."""

    # Where each setting that has been chosen got its value. It must be the first field; see `__new__`.
    _layers: Mapping[str, Layer] = field(default_factory=dict, repr=False, compare=False)

    # Model
    dim: int = size(128, "width of the model", least=2)
    n_layers: int = setting(4, "number of blocks", least=1, most=4096)
    n_heads: int | None = size(None, "query heads; by default the fewest of size 64 or less")
    n_kv_heads: int | None = size(None, "key and value heads; by default half of an even n_heads")
    head_dim: int | None = size(None, "size of a head; by default dim over n_heads", least=2)
    ffn_dim: int | None = size(None, "width of the MLP or of each expert; by default 8/3 of dim")
    max_seq_len: int = size(256, "tokens per sequence", least=2)
    rope_theta: float = setting(1e4, "base of the rotary embedding", above=1, most=_MOST_FACTOR)
    rope_scaling: str = setting("none", "scale the rotary embedding for a longer context", choices="none llama3 yarn")
    rope_factor: float | None = setting(
        None, "how far; by default max_seq_len over rope_original_len", least=1, most=_MOST_FACTOR
    )
    rope_original_len: int | None = size(None, "the context before scaling; by default that of init_from")
    rope_slow_turns: float | None = setting(
        None, "features with fewer turns in it are slowed fully; by default 1", above=0, most=_MOST_FACTOR
    )
    rope_fast_turns: float | None = setting(
        None, "those with more stay as they are; by default 4, or 32 for yarn", above=0, most=_MOST_FACTOR
    )
    rope_attention_factor: float | None = setting(
        None, "yarn's scale on queries and keys; by default 1 + ln(rope_factor) / 10", above=0, most=_MOST_FACTOR
    )
    norm_eps: float = setting(1e-6, "added to the mean square in each norm", above=0, most=_MOST_FACTOR)
    tie_embeddings: bool = setting(True, "use the embedding as the output layer")
    qk_norm: bool = setting(True, "normalise queries and keys, as Qwen3 does")
    qkv_bias: bool = setting(False, "add a bias to queries, keys and values, as Qwen2 does")
    use_flash_attn: bool = setting(True, "fused attention; false takes the plain reference path")
    document_mask: bool = setting(False, "keep attention within each packed document")

    # Mixture of experts
    use_moe: bool = setting(False, "replace each MLP by a mixture of experts")
    n_experts: int = size(4, "routed experts per block")
    experts_per_token: int = size(2, "routed experts that each token visits")
    n_shared_experts: int = size(0, "experts that every token visits", least=0)
    shared_expert_gate: bool = setting(False, "scale the shared experts by a learnt gate, as Qwen2 does")
    norm_topk_prob: bool | None = setting(None, "scale a token's routing weights to add up to 1; by default if several")
    aux_loss_weight: float = setting(0.01, "weight of the loss that balances the experts", least=0, most=_MOST_FACTOR)
    model_type: str = setting("auto", "mixtral is exported as one, if it has that shape", choices="auto mixtral")

    # DeepSeek-V3, by the names in its config.json
    kv_lora_rank: int | None = size(None, "latent attention of this rank, in place of KV heads and qk_norm")
    q_lora_rank: int | None = size(None, "a latent for its queries too")
    qk_nope_head_dim: int | None = size(None, "the part of its queries and keys without RoPE; by default head_dim")
    qk_rope_head_dim: int | None = size(None, "the part with RoPE; by default half of that", least=2)
    v_head_dim: int | None = size(None, "size of its values; by default head_dim")
    mscale_all_dim: float | None = setting(
        None, "how much yarn sharpens its softmax, such as 1", above=0, most=_MOST_FACTOR
    )
    scoring_func: str = setting("softmax", "sigmoid brings a bias that balances the experts", choices="softmax sigmoid")
    bias_update_speed: float | None = setting(
        None, "that bias's step; by default learning_rate, held within 0.001 and 0.01", least=0, most=_MOST_FACTOR
    )
    n_group: int = size(1, "groups that its experts form")
    topk_group: int | None = size(None, "groups that a token may visit; by default all")
    routed_scaling_factor: float = setting(1.0, "factor on its routing weights", above=0, most=_MOST_FACTOR)
    first_k_dense_replace: int = size(0, "first layers that have no experts", least=0)
    intermediate_size: int | None = size(None, "width of their MLP; by default that of the experts that a token visits")

    # Data
    data_path: Sequence[str] = setting(
        (), "files, folders, globs or hf:NAME; to mix, 0.7 A 0.3 B; by default Python's source"
    )
    val_path: Sequence[str] = setting((), "validation data; by default the validation split, or a part of data_path")
    text_field: str | None = setting(
        None,
        "field of the text or ids, such as a.b, or a+b to join; by default text or content. "
        "In conversations +a uses a field and -a leaves it out",
    )
    quoting: str = setting("auto", "whether a table's quotes enclose cells or are text", choices="auto csv none")
    encoding: str | None = setting(None, "of the files that are not UTF-8 and have no BOM, such as gb18030")
    split: str | None = setting(None, "shares of token files for training, validation and test, such as 949,50,1")
    max_samples: int | None = setting(
        None, "read only the first so many records of each path", least=1, most=_MOST_COUNT
    )
    tokenizer: str | None = setting(None, "tokenizer.json, folder or hub name; by default one is trained")
    vocab_size: int | None = size(None, "entries; by default the tokenizer's, or 6400 to train")
    eos_token: str | None = setting(None, "token that follows each document; by default the tokenizer's")
    bos_token: str | None = setting(None, "token that begins each document, or none; by default that of init_from")
    parse_special_tokens: bool | None = setting(
        None, "read a special token's spelling as that token; by default where it parts or frames the documents"
    )
    max_bad_records: float = setting(0.01, "share of the records that may be skipped as unusable", least=0)
    eval_tokens: int = setting(1_000_000, "most tokens per evaluation during training; 0 means all", least=0)
    num_workers: int = setting(1, "background threads that read and tokenise; 0 means none", least=0, most=1024)

    # Length
    epochs: int | None = setting(
        None, "passes over the data; by default 1, or more for sft on little data", least=1, most=_MOST_COUNT
    )
    max_steps: int | None = setting(None, "optimizer steps; without epochs the data repeats", least=1, most=_MOST_COUNT)
    max_tokens: int | None = setting(None, "the same in tokens, such as 2e9, 2B or 300M", least=1, most=_MOST_COUNT)
    stop_step: int | None = setting(None, "save and stop at this step, on the same schedule", least=1)
    max_minutes: float | None = setting(None, "save and stop after this long, on the same schedule", above=0)

    # Batch
    batch_size: int = size(16, "sequences per data-parallel rank and micro-step")
    accumulation_steps: int | None = size(None, "micro-steps per optimizer step; by default 1")
    global_batch_size: int | None = size(
        None, "sequences per step over all ranks; on a GPU with no batch flag, by the model's size"
    )

    # Optimizer
    optimizer: str = setting("muon", "muon leaves embeddings and norms to AdamW", choices="muon adamw")
    lr_schedule: str = setting("wsd", "wsd warms up, holds, then decays", choices="wsd linear cosine constant")
    learning_rate: float | None = setting(
        None,
        "peak rate, in AdamW's units; by default from dim, batch, length and init_from",
        least=0,
        most=_MOST_FACTOR,
    )
    min_lr: float | None = setting(None, "final rate; by default 1% of learning_rate", least=0, most=_MOST_FACTOR)
    warmup_iters: float = setting(0.02, "warm-up steps or, below 1, a fraction of the run", least=0)
    decay_iters: float | None = setting(
        None, "likewise: wsd's last steps, which decay; or the step at which the others reach min_lr", least=0
    )
    adam_betas: Sequence[float] = setting((), "AdamW's two; by default 0.9 0.95, or 0.5 0.99 beside Muon")
    weight_decay: float = setting(0.1, "decoupled decay of the blocks' matrices", least=0, most=1e6)
    repeat_decay: float = setting(
        1.0, "factor on the decay that keeps repeated data from being learnt by heart; 0 means none", least=0, most=1e6
    )
    grad_clip: float = setting(1.0, "largest global gradient norm; 0 means no clipping", least=0)
    seed: int = setting(0, "decides the initial weights and the order of the data", least=0)

    # Device
    device: str = setting("auto", "auto, cpu, cuda, npu or mps, with an optional index such as cuda:1")
    dtype: str = setting("auto", "of computation; weights stay float32", choices="auto bfloat16 float16 float32")
    compile: str = setting("auto", "compile each block; auto does in long runs", choices="auto true false")
    recompute: str = setting("none", "trade time for activation memory", choices="none selective full")

    # Parallel
    parallel: str = setting(
        "ddp", "zero2 shards gradients and optimizer state, and fsdp the weights too", choices="ddp zero2 fsdp"
    )
    shard_size: int | None = size(None, "shard within groups of this many ranks, and replicate across")
    tp: int = size(1, "tensor parallelism: ranks that divide each layer")
    cp: int = size(1, "context parallelism: ranks that divide each sequence")
    cp_method: str = setting("ulysses", "ulysses exchanges heads, ring passes keys round", choices="ulysses ring")
    ep: int = size(1, "expert parallelism: ranks, of those above, that divide the experts")
    pp: int = size(1, "pipeline parallelism: ranks that divide the layers")
    pp_schedule: str = setting("1f1b", "the other two give each rank two stages", choices="1f1b interleaved dualpipev")
    dist_timeout: float = setting(1800, "seconds that a rank waits for the others", above=0)

    # Run
    out_dir: str = setting("out", "the run folder; a run found there is resumed")
    overwrite: bool = setting(False, "remove the run in out_dir and start again")
    log_interval: int = setting(10, "steps between progress lines; 0 means none", least=0)
    eval_interval: int | str = setting(
        250, "steps or time between evaluations; 0 means only at the end; 5m on an accelerator", least=0
    )
    save_interval: int | str = setting(
        250, "steps or time between checkpoints; 0 means only at the end; 10m on an accelerator", least=0
    )
    keep_checkpoints: int = setting(2, "newest checkpoints to keep, beside the best; 0 means all", least=0)
    init_from: str | None = setting(None, "run, checkpoint, transformers folder, hub name or .pth to start from")
    branch_from: str | None = setting(None, "run or checkpoint to go on from, with its optimizer, data and settings")
    pretrained_embedding_path: str | None = setting(None, ".pth or safetensors file with an embedding to start from")
    extra: Mapping[str, Any] = setting((), "NAME=VALUE: your own settings, for model_fn, the trackers and the report")

    # Fine-tuning
    stage: str = setting("pretrain", "what is learnt; the command sets it", choices=" ".join(STAGES))
    chat_template: str | None = setting(None, "Jinja, or a file or model with it; by default the model's, or ChatML")
    packing: bool = setting(
        True, "fill each row with examples; false gives each a row, so that a batch counts examples"
    )
    lora_rank: int = size(0, "freeze the model, and train adapters of this rank; 0 trains it all", least=0)
    lora_alpha: float | None = setting(
        None, "an adapter counts this over its rank; by default twice the rank", above=0, most=_MOST_FACTOR
    )
    lora_targets: Sequence[str] = setting(
        (), "the matrices that get one; by default all", choices=" ".join(["all", *PROJECTIONS])
    )
    quantize: str = setting("none", "nf4 holds the frozen matrices in four bits, as QLoRA does", choices="none nf4")
    dpo_beta: float = setting(0.1, "how firmly DPO keeps to the model that it starts from", above=0, most=_MOST_FACTOR)
    vision_tower: str | None = setting(None, "SigLIP or CLIP folder or hub name, through which the model is to see")
    image_max_pixels: int | None = setting(
        None, "shrink pictures to so many; by default the model's limit, or 262144", least=1, most=_MOST_COUNT
    )

    # Distillation and GRPO
    teacher: str | None = setting(None, "a model with the same tokenizer, whose predictions are learnt too")
    distill_weight: float = setting(0.5, "the share of the loss that is the KL from the teacher", least=0, most=1)
    distill_temperature: float = setting(1.0, "softens both models' predictions in that KL", least=0.01, most=100)
    reward: Sequence[str] = setting((), "exact, number or FILE.py:FUNCTION; several add up")
    num_generations: int = size(8, "answers that are sampled to each prompt", least=2)
    max_new_tokens: int | None = size(None, "most tokens in such an answer; by default 256, or half of a short row")
    temperature: float = setting(1.0, "at which they are sampled", least=0.01, most=100)

    # Tracking
    sample_prompt: Sequence[str] = setting((), "texts that the model continues at each evaluation")
    eval_tasks: Sequence[str] = setting(
        (), "benchmarks such as blimp, or files of questions, to score at each evaluation"
    )
    use_wandb: bool = setting(False, "log to Weights & Biases; offline where nobody is logged in")
    wandb_project: str = setting("minilm", "the project, in wandb and the other trackers")
    report_to: Sequence[str] = setting((), "trackers to log to", choices="wandb tensorboard swanlab mlflow")
    profile: bool = setting(False, "time data, forward, backward and optimizer in each step")
    profile_interval: int = setting(20, "steps between the profile's tables", least=1, most=_MOST_COUNT)

    # Dry run
    dry_run: bool = setting(False, "simulate each rank's memory instead of training; needs no device and no data")
    world_size: int | None = setting(
        None, "processes to simulate; by default the launcher's, or 1", least=1, most=1 << 20
    )
    target: str | None = setting(None, f"device to simulate: {', '.join(TARGETS)}, or a size such as 24GiB")
    price_per_hour: float | None = setting(None, "of one device, for the cost of the run", least=0, most=_MOST_FACTOR)
    json: bool = setting(False, "print a dry run's answer as one JSON object")

    _is_command: bool = field(default=False, repr=False, compare=False)  # only a command lets the device pick a batch
    _vision: str | None = field(default=None, repr=False, compare=False)  # the part of `ModelConfig` that has no flags

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        config = super().__new__(cls)
        if keywords:  # `__post_init__` cannot tell a keyword from a default
            # `dataclasses.replace` passes its caller's keywords first, and then the other fields in their order.
            vars(config)["_written"] = tuple(takewhile(lambda name: name != "_layers", keywords))
        return config

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SETTINGS and name in vars(self):  # assigned after it was made
            self._layers = {**self._layers, name: Layer.USER}
        super().__setattr__(name, value)

    def __post_init__(self) -> None:
        self._layers = {**self._layers, **dict.fromkeys(vars(self).pop("_written", ()), Layer.USER)}
        vars(self).update({name: coerce(name, getattr(self, name)) for name in SETTINGS})
        model_config(self)
        if self.split:
            split_bounds(self.split)
        if self.target:
            find_target(self.target)
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            advice = "use a name of Python's, such as gb18030 or cp1252"
            raise InputError(f"unknown encoding {brief(self.encoding)}; {advice}") from None
        if self.learning_rate is not None:
            check_rates(self.learning_rate, self.min_lr or 0)

    @classmethod
    def from_args(cls, args: Sequence[str]) -> Self:
        """Read a command line. Flags win over `--config`, and that over `--preset`."""
        from minilm.config.flags import read_settings  # which needs this module's declarations

        return cls(**read_settings([str(arg) for arg in args]))


SETTINGS: dict[str, Field[Any]] = {each.name: each for each in fields(Config) if each.metadata}

DEGREES = {name: SETTINGS[name].default for name in ("shard_size", "tp", "cp", "ep", "pp")}
DRY_RUN_SETTINGS = ("dry_run", "world_size", "target", "price_per_hour", "json")
HOOKS = ("model_fn", "optimizer_fn", "loss_fn")  # not settings, though a run's config.yaml records them
LENGTHS = ("epochs", "max_steps", "max_tokens")
# Beside the model's shape, the data and the tokenizer, a resumed run must keep these.
FIXED = (
    *("stage", "seed", "optimizer", "extra", "eos_token", "packing", "vision_tower", "image_max_pixels"),
    *("lora_rank", "lora_alpha", "lora_targets", "quantize"),
)
# A run stores nothing that ties it to a place, a number of processes or one invocation.
_LAYOUT = ("accumulation_steps", "cp_method", "pp_schedule", *DEGREES)
_NOT_STORED = ("out_dir", "overwrite", "stop_step", "max_minutes", *DRY_RUN_SETTINGS, *_LAYOUT)


def layer_of(config: Config, name: str) -> Layer | None:
    """Return where the setting got its value, or None while it is open. The value None leaves a setting open."""
    value = getattr(config, name)
    # A value may also come from a subclass's default, or from a copy that `asdict` has made.
    is_changed = name in SETTINGS and value not in (SETTINGS[name].default, [], {})
    return None if value is None else config._layers.get(name, Layer.USER if is_changed else None)


def is_set(config: Config, name: str) -> bool:
    return layer_of(config, name) is not None


def is_given(config: Config, name: str) -> bool:
    return layer_of(config, name) in _CHOSEN_BY_THE_USER


def with_defaults(config: Config, layer: Layer, values: Mapping[str, Any]) -> Config:
    """Give each setting that is still open its value in this layer."""
    taken = {name: value for name, value in values.items() if name in SETTINGS and not is_set(config, name)}
    filled = replace(config, **taken)
    filled._layers = {**config._layers, **dict.fromkeys(taken, layer)}
    return filled


def refined(config: Config, **values: Any) -> Config:
    """Put settings in their final form, such as a whole path or a real device, and remember where they came from."""
    final = replace(config, **values)
    final._layers = {**config._layers, **{name: layer_of(config, name) or Layer.DERIVED for name in values}}
    return final


def reads_examples(config: Config) -> bool:
    """Tell whether the stage trains on whole examples, such as conversations, and not on running text."""
    return STAGES[config.stage].reader is not None


def reads_pictures(config: Config) -> bool:
    """Tell whether the model has a vision encoder, and the stage shows it pictures."""
    return bool(config._vision or config.vision_tower) and "vision_tower" in STAGES[config.stage].flags


def starts_from_scratch(config: Config) -> bool:
    """Tell whether all the weights are drawn from the seed, and all train."""
    return all(getattr(config, name) in (SETTINGS[name].default, []) for name in INIT_FROM_FLAGS)


def has_open_length(config: Config) -> bool:
    """Tell whether the examples are to decide `max_seq_len`."""
    return (
        reads_examples(config)
        and layer_of(config, "max_seq_len") == Layer.TASK
        and not is_given(config, "rope_scaling")
    )


def has_open_micro_batch(config: Config) -> bool:
    """Tell whether the device may decide `batch_size`. A pretraining `Config` made in Python keeps its default."""
    is_chosen = layer_of(config, "batch_size") in (Layer.USER, Layer.LLAMA_FACTORY, Layer.FILE, Layer.PARENT)
    return not is_chosen and (config._is_command or reads_examples(config))


def has_no_batch_flag(config: Config) -> bool:
    return has_open_micro_batch(config) and config.accumulation_steps is None and config.global_batch_size is None


def may_pad_batch(config: Config) -> bool:
    """Tell whether minilm chose the global batch, which then has to work at any number of processes."""
    return layer_of(config, "global_batch_size") in (Layer.PARENT, Layer.STORED, Layer.TASK, Layer.DEVICE)


def seconds_of(interval: int | str) -> float | None:
    """Return the seconds in a time such as 90s, 10m or 1.5h, or None for a number of steps."""
    time = re.fullmatch(r"(\d{1,9}(?:\.\d+)?|\.\d+) ?([smh])", str(interval).strip().lower())
    return float(time[1]) * _SECONDS[time[2]] if time else None


def stored_settings(config: Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in SETTINGS if name not in _NOT_STORED}


def reusable_settings(config: Config) -> dict[str, Any]:
    """Return what a run's config.yaml holds. `head_dim` and `norm_topk_prob` stay open if they have their defaults."""
    stored = stored_settings(config)
    usual = {"head_dim": config.dim / (config.n_heads or 1), "norm_topk_prob": config.experts_per_token > 1}
    return stored | {name: None for name, value in usual.items() if stored[name] == value}


def stored_shape(stored: dict[str, Any]) -> ModelConfig:
    """Return a stored run's `ModelConfig`. A setting that was added after the run was stored gets its default."""
    return model_config(Config(**{each.name: stored[each.name] for each in fields(ModelConfig) if each.name in stored}))


def check_rates(peak: float, final: float) -> None:
    if final > peak:
        raise InputError(f"min_lr {final} is above learning_rate {peak:.3g}; lower min_lr")


def split_bounds(split: str) -> tuple[float, float]:
    """Return where the training and the validation part of `--split` end, as fractions of the data."""
    with suppress(ValueError):
        parts = [float(part) for part in split.split(",")]
        training, validation, test = parts + [0] * (3 - len(parts))
        total = training + validation + test
        if training > 0 and validation >= 0 and test >= 0 and total < math.inf:
            return training / total, training / total + validation / total
    raise InputError(f"split must be shares for training, validation and test, such as 949,50,1, not {brief(split)}")


def kind_of(name: str) -> Any:
    """Return a setting's type (bool, int, float, str, Mapping or Sequence), whether or not it may be None."""
    declared = SETTINGS[name].type
    kind = get_args(declared)[0] if isinstance(declared, UnionType) else declared
    return get_origin(kind) or kind


def coerce(name: str, value: Any) -> Any:
    """Convert a value from a flag, YAML or Python to the setting's type, and check its limits."""
    kind, rules = kind_of(name), SETTINGS[name].metadata
    if value is None and NoneType in get_args(SETTINGS[name].type):
        return None
    if name == "extra":
        return as_extra(value)
    if name == "adam_betas":
        return _betas(value)
    if name == "max_tokens" and (amount := re.fullmatch(r"(\d{1,18}\.?\d{0,18}) ?([kmbgt])", str(value).lower())):
        value = math.ceil(Fraction(amount[1]) * _MULTIPLES[amount[2]])
    takes_time = SETTINGS[name].type == int | str
    if takes_time and isinstance(value, str) and seconds_of(value) is not None:
        return value.strip().lower() if seconds_of(value) else 0
    try:
        result = _convert(kind, value)
    except (KeyError, TypeError, ValueError):
        expected = _EXPECTED.get(kind, "non-empty text")
        if takes_time:
            expected += " of steps, or a time such as 90s, 10m or 2h"
        if name == "max_tokens":
            expected += ", such as 2e9, 2B or 300M"
        raise InputError(f"{name} must be {expected}, not {brief(value)}") from None
    text = "".join(result) if name in ("eos_token", "bos_token", "sample_prompt") else ""
    if not is_valid_text(text):
        raise InputError(f"{name} is not valid text in this terminal's encoding")
    if rules["choices"] and kind is Sequence:
        words = " ".join(result).replace(",", " ").split()
        return [_choice(name, word) for word in words if word.lower() != "none"]
    if rules["choices"]:
        return _choice(name, result)
    if kind in (int, float):
        if result < rules["least"]:
            raise InputError(f"{name} must be at least {rules['least']}, not {result:g}")
        if result <= rules["above"]:
            raise InputError(f"{name} must be above {rules['above']}, not {result:g}")
        if result > rules["most"]:
            raise InputError(f"{name} must be at most {rules['most']:,}, not {result:g}")
    return result


def _betas(value: Any) -> list[float]:
    """Parse AdamW's betas from `0.9 0.95`, `0.9,0.95` or `(0.9, 0.95)`."""
    with suppress(TypeError, ValueError):
        betas = [float(word) for word in re.findall(r"[^\s,()\[\]]+", " ".join(_convert(Sequence, value)))]
        if len(betas) in (0, 2) and all(0 <= beta < 1 for beta in betas):
            return betas
    raise InputError(f"adam_betas must be two numbers from 0 up to but not 1, such as 0.9 0.95, not {brief(value)}")


def to_boolean(value: Any) -> bool | None:
    return _BOOLEANS.get(str(value).lower())


def _choice(name: str, text: str) -> str:
    word, choices = text.lower(), SETTINGS[name].metadata["choices"]
    word = str(_BOOLEANS[word]).lower() if word in _BOOLEANS else _SYNONYMS.get(word, word)
    if word not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {brief(text)}")
    return word


def _convert(kind: Any, value: Any) -> Any:
    if kind is Sequence:
        items = [] if value is None else value if isinstance(value, list | tuple) else [value]
        return [_convert(str, item) for item in items]
    if value is None or value == "" or isinstance(value, list | tuple | dict):
        raise TypeError
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if kind is str:
        return text
    if kind is bool:
        return _BOOLEANS[text.lower()]
    number = float(text)  # also for whole numbers, so that 1e6 is one
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return int(text) if kind is int and text.isdigit() else kind(number)
