"""The custom parts that a user may pass to a `Trainer`: a model, optimizers, a loss and rewards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from minilm.config.layout import Layout
from minilm.config.settings import Config, reads_examples
from minilm.config.spec import Spec
from minilm.errors import InputError, first_line
from minilm.model.custom import LossFn, describe_classes, in_full_precision
from minilm.model.decoder import Decoder
from minilm.run.job import Job
from minilm.runtime.devices import HOST, seeded
from minilm.runtime.group import Runtime
from minilm.trainer.step import TrainState

ModelFn = Callable[[Config], nn.Module]
RewardFn = Callable[..., Any]
OptimizerFn = Callable[[nn.Module, Config], Optimizer | Sequence[Optimizer]]


@dataclass(frozen=True)
class Hooks:
    model_fn: ModelFn | None = None
    optimizer_fn: OptimizerFn | None = None
    loss_fn: LossFn | None = None
    reward_fn: RewardFn | Sequence[RewardFn] | None = None

    @property
    def names(self) -> list[str]:
        return [name for name, hook in vars(self).items() if hook]

    def check_layout(self, layout: Layout) -> None:
        for name, refused in (("model_fn", ("tp", "cp", "ep", "pp")), ("loss_fn", ("tp", "cp"))):
            for axis in refused:
                if getattr(self, name) and axis in layout.axes:
                    raise InputError(
                        f"{name} together with --{axis} is not supported; use --parallel fsdp in its place"
                    )


NO_HOOKS = Hooks()


def custom_model(model_fn: ModelFn, spec: Spec) -> nn.Module:
    if spec.model._vision:
        raise InputError("a model that sees takes no model_fn")
    with seeded(HOST, spec.config.seed % 2**64):  # so that all ranks start from the same weights
        model = model_fn(spec.as_config())
    if not isinstance(model, nn.Module) or not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"model_fn must give an nn.Module with parameters to train, not this {type(model).__name__}")
    if any(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()]):
        raise InputError("model_fn gave a model on the meta device; build it on the CPU, with its initial weights")
    in_full_precision(model)
    if spec.model.document_mask and not isinstance(model, Decoder):
        needs_it = f"{spec.config.stage} needs it, so derive yours from Decoder"
        advice = needs_it if reads_examples(spec.config) else "omit that"
        raise InputError(f"a custom model is given only tokens, so it cannot honour --document_mask; {advice}")
    return model


def custom_optimizers(optimizer_fn: OptimizerFn, model: nn.Module, spec: Spec, runtime: Runtime) -> list[Optimizer]:
    optimizers: list[Optimizer] = []

    def make() -> None:
        try:
            made = optimizer_fn(model, spec.as_config())
        except (AttributeError, KeyError) as error:
            if runtime.layout.pp == 1:
                raise
            hint = "under --pp a rank has only its own stage, so choose among model.named_parameters()"
            raise InputError(f"optimizer_fn failed ({first_line(error)}); {hint}") from error
        optimizers.extend(made if isinstance(made, Sequence) else [made])
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            raise InputError(f"optimizer_fn must give an optimizer or a list of them, not {made!r}")

    runtime.on_all(make)  # it may fail on one stage of a pipeline alone
    own = set(model.parameters())
    if any(p not in own for each in optimizers for group in each.param_groups for p in group["params"]):
        raise InputError("optimizer_fn must train the parameters of the model that it is given, and no others")
    return optimizers


def record_hooks(job: Job, state: TrainState, hooks: Hooks) -> None:
    """Describe in the run's record what the hooks have made, so that reports are true and a resume notices a change."""
    made: dict[str, Any] = {}
    if hooks.model_fn:
        made["model_fn"] = describe_classes(state.model.module)
    if hooks.optimizer_fn:
        made["optimizer_fn"] = " and ".join(dict.fromkeys(type(each).__name__ for each in state.optimizers))
        numbers = [item for each in state.optimizers for item in each.defaults.items() if item[0] != "lr"]
        made["optimizer_settings"] = [
            f"{key} {value}" for key, value in numbers if isinstance(value, int | float | tuple)
        ]
        made["rate_ratio"] = state.optimizers.shown_ratio
    if hooks.loss_fn:
        made["loss_fn"] = getattr(hooks.loss_fn, "__name__", type(hooks.loss_fn).__name__)
    before, job.record.hooks = job.record.hooks, made
    if job.resumed and job.first_step:
        job.runtime.on_rank(0, lambda: _refuse_other_classes(before, made, job))


def _refuse_other_classes(before: dict[str, Any], now: dict[str, Any], job: Job) -> None:
    for name in ("model_fn", "optimizer_fn"):
        if name in before and name in now and before[name] != now[name]:
            raise InputError(
                f"{job.folder.path} holds a different run: {name} gave {before[name]}, and now gives {now[name]}. "
                "Use another out_dir; to go on from this run there, give it as branch_from"
            )
