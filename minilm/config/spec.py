"""`resolve`: from what the user asked for to what a run, or a dry run, does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

import yaml

from minilm.config.hardware import Hardware
from minilm.config.layout import Layout, batch_sizes, layout_of
from minilm.config.model import ModelConfig, model_config
from minilm.config.settings import SETTINGS, Config, Start, check_rates
from minilm.errors import InputError

_ENDLESS = 10**18


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The constants of training that have no flag. A run stores them, and keeps them when it is resumed.

    The defaults here are release 1's, and stand for whatever a stored run lacks. Never change one: change `NEW_RUNS`.
    """

    # The default peak rate, which falls with the root of the width beyond `base_dim`.
    muon_rate: float = 1e-2
    adamw_rate: float = 3e-3
    base_dim: int = 128
    # Muon's also follows these powers of the tokens in a step and of the run's length; see `_learning_rates`.
    batch_exponent: float = 0
    length_exponent: float = 0
    init_from_divisor: float = 30  # the rate for random weights would undo what trained ones know
    min_lr_divisor: float = 100
    wsd_decay_fraction: float = 0.65
    warms_up_again: bool = False  # when a run is extended after its rate has fallen

    # Standard deviations at the start.
    embedding_std: float = 0.02
    projection_std: float = 0.2  # over the root of the number of inputs
    widest_embedding: float = (
        _ENDLESS  # beyond this width its deviation falls with the root, to keep the first logits small
    )
    alternate_last_gain: bool = False
    drawn_together: int = _ENDLESS  # values from one seed

    adamw_betas: tuple[float, float] = (0.9, 0.95)
    adamw_eps: float = 1e-10

    # AdamW beside Muon. Most tokens are rare, so an embedding wants little momentum and a long memory for its scale.
    betas_beside_muon: tuple[float, float] = (0.5, 0.99)
    embedding_rate_ratio: float = 1.5
    vector_rate_ratio: float = 3

    muon_balances: bool = False  # see `orthogonalise`
    output_rate_ratio: float = 1  # of the projections that write to the residual stream
    muon_momentum: float = 0.95
    muon_first_momentum: float = 0.85  # gradients turn quickly at first, so the memory starts short
    muon_momentum_steps: int = 300
    muon_update_rms: float = 0.2  # a typical AdamW update's, so that a learning rate means the same under both
    # Each round's quintic is the one that brings its range of singular values nearest to 1, as in Polar Express
    # (Amsel et al., 2025), with 2% to spare for rounding. Together they take 0.02 to 1 into 0.89 to 1.11.
    newton_schulz: tuple[tuple[float, float, float], ...] = (
        (7.5044, -20.3948, 14.7405),
        (3.1911, -2.3070, 0.4601),
        (2.2229, -1.5568, 0.3842),
    )

    def embedding_std_at(self, dim: int) -> float:
        return self.embedding_std * min(1, self.widest_embedding / dim) ** 0.5


NEW_RUNS = Recipe(
    batch_exponent=0.25,
    length_exponent=0.25,
    warms_up_again=True,
    widest_embedding=1024,
    alternate_last_gain=True,
    drawn_together=1 << 20,
    embedding_rate_ratio=2.2,
    muon_balances=True,
    output_rate_ratio=0.5,
)

# A run also stores the settings' defaults as they were when it began. Release 1 stored none, and had these.
RELEASE_1_DEFAULTS: dict[str, Any] = yaml.safe_load("""{
    dim: 128, n_layers: 4, max_seq_len: 256, rope_theta: 10000.0, norm_eps: 1.0e-6, tie_embeddings: true, qk_norm: true,
    qkv_bias: false, use_flash_attn: true, document_mask: false, use_moe: false, n_experts: 4, experts_per_token: 2,
    n_shared_experts: 0, shared_expert_gate: false, aux_loss_weight: 0.01, max_bad_records: 0.01, eval_tokens: 1000000,
    num_workers: 1, epochs: null, batch_size: 16, global_batch_size: null, optimizer: muon, lr_schedule: wsd,
    learning_rate: null, min_lr: null, warmup_iters: 0.02, weight_decay: 0.1, grad_clip: 1.0, seed: 0, dtype: auto,
    compile: auto, recompute: none, parallel: ddp, log_interval: 10, eval_interval: 250, save_interval: 250,
    keep_checkpoints: 2,
}""")


def stored_recipe(stored: Mapping[str, Any]) -> Recipe:
    """From JSON. Raises a TypeError or ValueError for values that no run could have had."""

    def like(default: Any, value: Any) -> Any:
        if isinstance(default, tuple):
            return tuple(like(default[0], each) for each in value)
        if not abs(value) < 1e30:
            raise ValueError
        return value

    recipe = Recipe(**{name: like(getattr(Recipe, name), value) for name, value in stored.items()})
    betas = recipe.adamw_betas, recipe.betas_beside_muon
    numbers = {name: value for name, value in vars(recipe).items() if not isinstance(value, tuple)}
    if (
        any(value < 0 or (value == 0 and getattr(Recipe, name)) for name, value in numbers.items())
        or any(len(pair) != 2 or min(pair) < 0 or max(pair) >= 1 for pair in betas)
        or any(len(quintic) != 3 for quintic in recipe.newton_schulz)
    ):
        raise ValueError
    return recipe


class Extension(NamedTuple):
    """A change of a run's length, after `step`."""

    step: int
    steps_before: int
    rate: float | None  # from which it warms up again, if it does


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A run with every choice made. A field named like a setting of `Config` means the same."""

    model: ModelConfig
    layout: Layout
    recipe: Recipe

    batch_size: int
    global_batch_size: int
    steps: int  # of the schedule; an estimate unless `max_steps` sets it
    epochs: int | None  # None if the data repeats for as long as `max_steps` needs
    max_steps: int | None  # `max_tokens` counts here too
    stop_step: int | None
    start: Start

    optimizer: str
    lr_schedule: str
    learning_rate: float
    min_lr: float
    warmup_iters: float
    decay_iters: float | None
    extensions: Sequence[Extension] = ()
    adam_betas: Sequence[float]
    weight_decay: float
    grad_clip: float
    aux_loss_weight: float
    bias_update_speed: float | None
    seed: int
    init_from: str | None
    pretrained_embedding_path: str | None

    stage: str
    lora_rank: int
    lora_alpha: float
    lora_targets: Sequence[str]
    quantize: str
    dpo_beta: float
    vision_tower: str | None
    markers: tuple[int, ...]  # the tokens whose rows train under LoRA too

    dtype: str
    compile: bool
    auto: Mapping[str, str]  # what `auto` stands for in those two, whether or not it was asked for
    recompute: str
    use_flash_attn: bool
    dist_timeout: float

    max_bad_records: float
    num_workers: int
    log_interval: int
    eval_interval: int | str
    save_interval: int | str
    keep_checkpoints: int
    profile: bool
    profile_interval: int
    sample_prompt: Sequence[str]
    trackers: tuple[str, ...]

    _request: Config = field(repr=False)

    @property
    def micro_steps(self) -> int:
        return self.layout.micro_steps_from(math.ceil(self.global_batch_size / (self.batch_size * self.layout.dp)))

    @property
    def padding(self) -> int:
        """Sequences in a step beyond the global batch, where that does not divide among the ranks."""
        return self.micro_steps * self.batch_size * self.layout.dp - self.global_batch_size

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch_size * self.model.max_seq_len

    @property
    def writes_samples(self) -> bool:
        """Under tp, cp and pp a rank's model gives no logits."""
        return bool(self.sample_prompt) and self.layout.axes.keys() <= {"ep"}

    def tokens_at(self, step: int) -> int:
        return self.start.tokens + (step - self.start.step) * self.tokens_per_step

    def place_of(self, step: int) -> float:
        """On the schedule. It is the step itself, unless a branch has changed the tokens in a step."""
        if step < self.start.step:
            return step * self.start.tokens / (self.start.step * self.tokens_per_step)
        return self.tokens_at(step) / self.tokens_per_step

    def as_config(self) -> Config:
        """A new `Config` with nothing left to derive, for config.yaml and for a researcher's hooks."""
        chosen = {name: value for name, value in vars(self).items() if name in SETTINGS and name != "max_steps"}
        return replace(self._request, **asdict(self.model) | chosen, accumulation_steps=None)


def resolve(
    config: Config,
    world_size: int = 1,
    hardware: Hardware | None = None,
    *,
    epoch_tokens: int | None = None,
    recipe: Recipe | None = None,
    auto: Mapping[str, str] | None = None,
) -> Spec:
    """It reads no file and asks no device. A run that is resumed brings the `recipe` and the `auto` that it stored."""
    hardware = hardware or Hardware("cpu")
    recipe = recipe or NEW_RUNS
    model = model_config(config)
    layout = layout_of(config, world_size)
    batch_size, global_batch_size = batch_sizes(config, layout)
    steps = _steps(config, epoch_tokens, global_batch_size)
    peak_rate, final_rate = _learning_rates(config, recipe, global_batch_size * model.max_seq_len, steps)

    flops = model.flops_per_token * global_batch_size * model.max_seq_len * steps / world_size
    auto = {"dtype": hardware.fastest_dtype, "compile": str(hardware.compiling_repays(flops)).lower(), **(auto or {})}
    chosen: dict[str, Any] = {
        "batch_size": batch_size,
        "global_batch_size": global_batch_size,
        "epochs": config.epochs if epoch_tokens is None else epoch_limit(config),
        "max_steps": step_limit(config, global_batch_size),
        "start": config._start,
        "learning_rate": peak_rate,
        "min_lr": final_rate,
        "dtype": auto["dtype"] if config.dtype == "auto" else config.dtype,
        "compile": (auto["compile"] if config.compile == "auto" else config.compile) == "true",
    }
    if model.scoring_func == "sigmoid" and config.bias_update_speed is None:  # it has to keep up with the router
        chosen["bias_update_speed"] = min(max(peak_rate, 0.001), 0.01)
    as_asked = {each.name: getattr(config, each.name) for each in fields(Spec) if each.name in SETTINGS}
    trackers = tuple(dict.fromkeys(["wandb", *config.report_to] if config.use_wandb else config.report_to))
    parts: dict[str, Any] = {"model": model, "layout": layout, "recipe": recipe, "steps": steps, "auto": auto}
    return Spec(**as_asked | chosen | parts, trackers=trackers, markers=config._markers, _request=replace(config))


def with_micro_batch(spec: Spec, at_most: int) -> Spec:
    """The same global batch, cut otherwise."""
    config = replace(spec.as_config(), batch_size=at_most, _batch_size_may_shrink=True)
    return replace(spec, batch_size=batch_sizes(config, spec.layout)[0])


def epoch_limit(config: Config) -> int | None:
    return config.epochs or (None if config.max_steps or config.max_tokens else 1)


def step_limit(config: Config, global_batch_size: int) -> int | None:
    """`max_tokens` ends with the first step that reaches it."""
    if not config.max_tokens:
        return config.max_steps
    start, step_tokens = config._start, global_batch_size * config.max_seq_len
    by_tokens = start.step + (max(0, config.max_tokens - start.tokens) + step_tokens - 1) // step_tokens
    return min(by_tokens, config.max_steps or by_tokens)


def _steps(config: Config, epoch_tokens: int | None, global_batch_size: int) -> int:
    max_steps, start = step_limit(config, global_batch_size), config._start
    if epoch_tokens is None:
        return max_steps or 1000  # any length will do for a dry run, and a real one insists on --max_steps
    step_tokens, rounding = global_batch_size * config.max_seq_len, 0
    if config.stage != "pretrain":  # the last batch is filled up, so that no example is lost
        rounding = step_tokens - 1
    elif epoch_tokens < step_tokens:
        raise InputError(
            f"the training data has {epoch_tokens:,} tokens, less than one batch of {global_batch_size} x "
            f"{config.max_seq_len} = {step_tokens:,}; add data, or lower --batch_size or --max_seq_len"
        )
    epochs = epoch_limit(config)
    limits = [max_steps, epochs and start.step + max(1, (epochs * epoch_tokens - start.read + rounding) // step_tokens)]
    return min(limit for limit in limits if limit)


def _learning_rates(config: Config, recipe: Recipe, step_tokens: int, steps: int) -> tuple[float, float]:
    """The peak and the final rate. Defaults are rounded, so that config.yaml shows them as a person would type them."""
    peak, final = config.learning_rate, config.min_lr
    if peak is None and (config.stage != "pretrain" or config.lora_rank):
        from minilm.config.tuning import default_rate

        peak = default_rate(config)
    elif peak is None:
        peak = recipe.muon_rate if config.optimizer == "muon" else recipe.adamw_rate
        peak *= min(1, recipe.base_dim / config.dim) ** 0.5
        if config.optimizer == "muon":
            # It was tuned on 500 steps of 4,096 tokens. A larger batch has less noise, until little is left to lose.
            peak *= min(4, max(1 / 4, step_tokens / 4096)) ** recipe.batch_exponent
            peak /= max(1, steps / 500) ** recipe.length_exponent
        if config.init_from:
            peak /= recipe.init_from_divisor
        peak = float(f"{peak:.2g}")
    if final is None:
        final = float(f"{peak / recipe.min_lr_divisor:.6g}")
    check_rates(peak, final)
    return peak, final
