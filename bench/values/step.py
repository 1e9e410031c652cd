"""The training step as it is compiled for a device, against the CPU's: eager, in float32, with no fused kernel."""

import io
from contextlib import redirect_stdout
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from bench.optimizers import relative_error
from bench.values.inputs import random_batch, randomise
from minilm import Config, Trainer
from minilm.config.spec import resolve
from minilm.model.layers import Kernels, use_kernels
from minilm.runtime.group import Runtime
from minilm.trainer.build import build_state
from minilm.trainer.guard import Verdict
from minilm.trainer.step import TrainState, train_step

# The vocabulary is too long for a reduction without a loop, and few sizes are powers of two, so kernels need masks.
SHAPE = {"dim": 48, "n_heads": 4, "n_kv_heads": 2, "head_dim": 16, "ffn_dim": 80, "vocab_size": 1100}
# The second step has another number of documents, and meets whatever the first left behind.
TRAINING = {"max_seq_len": 128, "batch_size": 4, "accumulation_steps": 1, "max_steps": 2, "optimizer": "adamw"}


def errors(runtime: Runtime, settings: dict[str, Any], dtype: str) -> dict[str, float]:
    """Return the relative errors of the loss, of the last norm's output, and of each gradient."""
    # In half precision a second layer would double the rounding error, and so hide a fault of 3%.
    settings = {"n_layers": 2 if dtype == "float32" else 1} | settings
    compiled = _build(runtime, settings | {"dtype": dtype, "compile": "true"})
    loss: Any = compiled.model.module.loss
    loss.kernels = replace(loss.kernels, logits_at_once=1)  # several chunks, as with a real vocabulary
    plain = _build(Runtime("cpu"), settings | {"dtype": "float32", "compile": "false", "recompute": "none"})
    use_kernels(plain.model.module, Kernels(fused_attention=False))

    ours, exact = _values(compiled), _values(plain)
    return {name: relative_error(ours[name], exact[name]) for name in exact}


def _build(runtime: Runtime, settings: dict[str, Any]) -> TrainState:
    given: dict[str, Any] = SHAPE | TRAINING | settings
    tokens = given.pop("trained_tokens", ())
    with TemporaryDirectory() as folder:
        if given.get("teacher"):  # its shape, of which a run is made
            with redirect_stdout(io.StringIO()):
                teacher = Config(**SHAPE | given["teacher"], max_seq_len=8, max_steps=1, device="cpu", out_dir=folder)
                Trainer(teacher, data=[f"text {number}" for number in range(100)]).fit()
            given["teacher"] = folder
        state = build_state(replace(resolve(Config(**given), 1, runtime.hardware), trained_tokens=tokens), runtime)
    for model in filter(None, [state.model.module, state.teacher]):
        randomise(model)
    if state.guard.loss_scale:
        state.guard.loss_scale = 1024  # a run finds one by skipping its first steps
    return state


def _values(state: TrainState) -> dict[str, Tensor]:
    """Take the steps, with no update, and join each tensor's values from all of them."""
    trained = {name: weight for name, weight in state.model.parameters.items() if weight.requires_grad}
    found: dict[str, list[Tensor]] = {"loss": [], "output": []}
    loss: Any = state.model.module.loss
    loss.register_forward_pre_hook(lambda _, inputs: found["output"].append(inputs[0].detach().clone()))
    torch.manual_seed(0)
    for batch in [random_batch(state.spec) for _ in range(state.spec.steps)]:
        result = train_step(state, batch, update=False)
        assert result.verdict is Verdict.PASSED, f"the step had a {result.verdict.value}"
        found["loss"].append(torch.tensor(result.totals["loss"]))
        for name, weight in trained.items():
            assert weight.grad is not None, f"{name} has no gradient"
            found.setdefault(f"gradient of {name}", []).append(weight.grad / result.loss_scale)
    return {name: torch.stack(values).cpu() for name, values in found.items()}
