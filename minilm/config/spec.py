"""`resolve` turns what the user asked for (`Config`) into what a run or a dry run does (`Spec`)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from minilm.config.hardware import Hardware
from minilm.config.layout import Layout, batch_sizes, layout_of
from minilm.config.model import ModelConfig, model_config
from minilm.config.settings import Config, check_rates, reads_examples, refined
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
    # Muon's rate also follows these powers of the tokens in a step and of the run's length; see `_learning_rates`.
    batch_exponent: float = 0
    length_exponent: float = 0
    init_from_divisor: float = 30  # the rate for random weights would undo what trained ones know
    min_lr_divisor: float = 100
    wsd_decay_fraction: float = 0.65
    warms_up_again: bool = False  # when a run is extended after its rate has fallen
    decay_per_epoch: float = 0  # of the weights, once the data repeats; see `repeat_decay`
    shortest_memory: int = 10_000  # in tokens. With more decay than that allows, the weights are mostly noise

    # Standard deviations of the initial weights.
    embedding_std: float = 0.02
    projection_std: float = 0.2  # divided by the square root of the number of inputs
    # Beyond this width, the embedding's deviation falls with the square root, to keep the first logits small.
    widest_embedding: float = _ENDLESS
    alternate_last_gain: bool = False
    drawn_together: int = _ENDLESS  # how many values are drawn from one seed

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
    decay_per_epoch=1.3,
    widest_embedding=1024,
    alternate_last_gain=True,
    drawn_together=1 << 20,
    embedding_rate_ratio=2.2,
    muon_balances=True,
    output_rate_ratio=0.5,
)


def stored_recipe(stored: Mapping[str, Any]) -> Recipe:
    """Read a recipe from stored JSON. Raise a TypeError or ValueError for values that no run could have had."""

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


class Start(NamedTuple):
    """The step and the token count at which a run begins. They are 0 except in a branch."""

    step: int = 0
    tokens: int = 0
    read: int = 0  # how many tokens of its `epochs` were already read


FROM_ZERO = Start()


class Extension(NamedTuple):
    """A change of a run's length, after `step`."""

    step: int
    steps_before: int
    rate: float | None  # the learning rate from which it warms up again, if it does


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A run with every choice made. `config` has the settings, and the other fields what follows from them."""

    config: Config
    model: ModelConfig
    layout: Layout
    recipe: Recipe

    batch_size: int
    global_batch_size: int

    steps: int  # of the schedule; an estimate unless `max_steps` sets it
    epochs: int | None  # None if the data repeats for as long as `max_steps` needs
    max_steps: int | None  # `max_tokens` counts here too
    start: Start
    extensions: Sequence[Extension] = ()
    learning_rate: float
    min_lr: float

    dtype: str
    compile: bool
    auto: Mapping[str, str]  # what `auto` means for `dtype` and `compile`, whether or not it was asked for

    trained_tokens: tuple[int, ...] = ()  # their rows train even if the rest of the embedding is frozen
    data_tokens: int | None = None  # the size of the data, if the weights have learnt from no other

    @property
    def trackers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(["wandb"] * self.config.use_wandb + list(self.config.report_to)))

    @property
    def micro_steps(self) -> int:
        return self.layout.micro_steps_from(math.ceil(self.global_batch_size / (self.batch_size * self.layout.dp)))

    @property
    def padding(self) -> int:
        """The number of filler sequences in a step, if the global batch does not divide among the ranks."""
        return self.micro_steps * self.batch_size * self.layout.dp - self.global_batch_size

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch_size * self.model.max_seq_len

    @property
    def writes_samples(self) -> bool:
        """Whether the run generates samples. It cannot under tp, cp or pp, where a rank's model gives no logits."""
        return bool(self.config.sample_prompt) and self.layout.axes.keys() <= {"ep"}

    def tokens_at(self, step: int) -> int:
        return self.start.tokens + (step - self.start.step) * self.tokens_per_step

    def place_of(self, step: int) -> float:
        """Return a step's place on the schedule: the step itself, unless a branch has changed the tokens per step."""
        if step < self.start.step:
            return step * self.start.tokens / (self.start.step * self.tokens_per_step)
        return self.tokens_at(step) / self.tokens_per_step

    def as_config(self) -> Config:
        """Return a new `Config` with nothing left to derive, for the run's record and for custom hooks."""
        names = ("batch_size", "global_batch_size", "epochs", "learning_rate", "min_lr", "dtype", "compile")
        derived = asdict(self.model) | {name: getattr(self, name) for name in names}
        return refined(self.config, **derived, accumulation_steps=None)


def resolve(
    config: Config,
    world_size: int = 1,
    hardware: Hardware | None = None,
    *,
    epoch_tokens: int | None = None,
    recipe: Recipe | None = None,
    auto: Mapping[str, str] | None = None,
    start: Start = FROM_ZERO,
) -> Spec:
    """Make every remaining choice, without touching a file or a device.

    A resumed run passes the `recipe` and the `auto` that it stored.
    """
    hardware = hardware or Hardware("cpu")
    recipe = recipe or NEW_RUNS
    model = model_config(config)
    layout = layout_of(config, world_size)
    batch_size, global_batch_size = batch_sizes(config, layout)
    steps = _steps(config, epoch_tokens, global_batch_size, start)
    peak_rate, final_rate = _learning_rates(config, recipe, global_batch_size * model.max_seq_len, steps)

    flops = model.flops_per_token * global_batch_size * model.max_seq_len * steps / world_size
    auto = {"dtype": hardware.fastest_dtype, "compile": str(hardware.compiling_repays(flops)).lower(), **(auto or {})}
    if model.scoring_func == "sigmoid" and config.bias_update_speed is None:  # the bias must keep up with the router
        config = refined(config, bias_update_speed=min(max(peak_rate, 0.001), 0.01))
    return Spec(
        config=replace(config),  # a copy, since the caller may go on to change theirs
        model=model,
        layout=layout,
        recipe=recipe,
        batch_size=batch_size,
        global_batch_size=global_batch_size,
        steps=steps,
        epochs=config.epochs if epoch_tokens is None else epoch_limit(config),
        max_steps=step_limit(config, global_batch_size, start),
        start=start,
        learning_rate=peak_rate,
        min_lr=final_rate,
        dtype=auto["dtype"] if config.dtype == "auto" else config.dtype,
        compile=(auto["compile"] if config.compile == "auto" else config.compile) == "true",
        auto=auto,
    )


def with_micro_batch(spec: Spec, at_most: int) -> Spec:
    """Cut the same global batch into the largest micro-batches of up to `at_most` sequences."""
    return replace(spec, batch_size=batch_sizes(spec.as_config(), spec.layout, at_most)[0])


def epoch_limit(config: Config) -> int | None:
    return config.epochs or (None if config.max_steps or config.max_tokens else 1)


def step_limit(config: Config, global_batch_size: int, start: Start = FROM_ZERO) -> int | None:
    """Return the last step that `max_steps` and `max_tokens` allow. The step that reaches `max_tokens` is taken."""
    if not config.max_tokens:
        return config.max_steps
    step_tokens = global_batch_size * config.max_seq_len
    by_tokens = start.step + (max(0, config.max_tokens - start.tokens) + step_tokens - 1) // step_tokens
    return min(by_tokens, config.max_steps or by_tokens)


def _steps(config: Config, epoch_tokens: int | None, global_batch_size: int, start: Start) -> int:
    max_steps = step_limit(config, global_batch_size, start)
    if epoch_tokens is None:
        return max_steps or 1000  # any length will do for a dry run, and a real one insists on --max_steps
    step_tokens, rounding = global_batch_size * config.max_seq_len, 0
    if reads_examples(config):  # the last batch is filled up, so that no example is lost
        rounding = step_tokens - 1
    elif epoch_tokens < step_tokens:
        raise InputError(
            f"the training data has {epoch_tokens:,} tokens, less than one batch of {global_batch_size} x "
            f"{config.max_seq_len} = {step_tokens:,}; add data, or lower --batch_size or --max_seq_len"
        )
    epochs = epoch_limit(config)
    limits = [max_steps, epochs and start.step + max(1, (epochs * epoch_tokens - start.read + rounding) // step_tokens)]
    return min(limit for limit in limits if limit)


def muon_rate(dim: int, step_tokens: int, recipe: Recipe) -> float:
    """Return Muon's best peak rate in a run of up to 500 steps from scratch."""
    # It was tuned on steps of 4,096 tokens. A larger batch has less noise, until little is left to lose.
    batch = min(4, max(1 / 4, step_tokens / 4096)) ** recipe.batch_exponent
    return recipe.muon_rate * _width_factor(dim, recipe) * batch


def _width_factor(dim: int, recipe: Recipe) -> float:
    return min(1, recipe.base_dim / dim) ** 0.5


def _learning_rates(config: Config, recipe: Recipe, step_tokens: int, steps: int) -> tuple[float, float]:
    """Return the peak and the final learning rate. Defaults are rounded, so that they read well in config.yaml."""
    peak, final = config.learning_rate, config.min_lr
    if peak is None:
        if config.optimizer == "muon":
            peak = muon_rate(config.dim, step_tokens, recipe) / max(1, steps / 500) ** recipe.length_exponent
        else:
            peak = recipe.adamw_rate * _width_factor(config.dim, recipe)
        if config.init_from:
            peak /= recipe.init_from_divisor
        peak = float(f"{peak:.2g}")
    if final is None:
        final = float(f"{peak / recipe.min_lr_divisor:.6g}")
    check_rates(peak, final)
    return peak, final
