"""What is compared, and how closely."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from bench import optimizers
from bench.values import step
from minilm.config.settings import PROJECTIONS
from minilm.runtime.group import Runtime

# On the relative error of the loss, of the model's output and of each gradient. docs/measurements.md has the errors.
BOUNDS = {
    "float32": {"loss": 1e-6, "output": 1e-5, "gradient": 1e-5},
    "float16": {"loss": 1e-4, "output": 2e-3, "gradient": 3e-3},
    "bfloat16": {"loss": 5e-4, "output": 1.5e-2, "gradient": 2e-2},
}

# The functions that a GPU compiles, as Python's stack names them.
MUON = ["_nesterov", "orthogonalise", "_descend"]
LOSSES = {
    "dpo": [],
    "grpo": ["PolicyLoss.forward_chunk"],
    "teacher": ["DistillationLoss.forward_chunk"],
}  # DPO's is eager
MODEL = ["Rotary.forward", "Decoder.run_blocks", "RMSNorm.forward", "Tensor.backward"]
JOINED, VARLEN, GROUPED = "aten.mm.dtype", "torch_attn._varlen_attn_backward.default", "aten._grouped_mm.default"


class Case(NamedTuple):
    name: str
    errors: Callable[[Runtime], dict[str, float]]  # by names whose first word is a key of `bounds`
    bounds: dict[str, float]
    functions: Sequence[str]  # each must launch a Triton kernel, or a part that fell back to eager mode would pass
    operators: Sequence[str] = ()  # each must be in a compiled graph, to show that the case took the GPU's path

    def check(self, runtime: Runtime) -> tuple[dict[str, float], list[str]]:
        """Return the largest error of each kind, and a sentence for each tensor that is beyond its bound."""
        errors, largest, faults = self.errors(runtime), {}, []
        for kind, bound in self.bounds.items():
            own = {name: error for name, error in errors.items() if name.split()[0] == kind}
            largest[kind] = max(own.values())
            beyond = [name for name in own if not own[name] <= bound]  # a NaN is beyond too
            faults += [f"the {name} is off by {own[name]:.1e}, with a bound of {bound:.1e}" for name in beyond]
        return largest, faults


def of_optimizers(dtype: str) -> Case:
    errors = partial(optimizers.update_errors, dtype=dtype, dim=40)
    return Case(f"optimizers-{dtype}", errors, {"update": optimizers.BOUNDS[dtype]}, MUON)


def of_model(name: str, dtype: str, settings: dict[str, Any], *operators: str) -> Case:
    functions = [*MODEL, *LOSSES.get(name, ["ChunkedCrossEntropy.forward_chunk"])]
    errors = partial(step.errors, settings=settings, dtype=dtype)
    return Case(f"{name}-{dtype}", errors, BOUNDS[dtype], functions, operators)


PACKED = {"document_mask": True}
UNTIED = {"tie_embeddings": False}  # or the embedding's gradient would dilute an error in the head's
QWEN2 = UNTIED | {"qkv_bias": True, "qk_norm": False}
MOE = {"use_moe": True, "n_shared_experts": 1, "shared_expert_gate": True}
# In bfloat16 rounding would send some tokens to other experts, which changes the gradients as much as a fault does.
ALL_EXPERTS = {"n_experts": 4, "experts_per_token": 4}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 40, "n_kv_heads": 4}
BIASED_ROUTER = {"use_moe": True, "scoring_func": "sigmoid", "n_experts": 8, "n_group": 4, "topk_group": 2}
LORA = PACKED | {
    "stage": "sft",
    "lora_rank": 8,
    "lora_alpha": 16,
    "lora_targets": PROJECTIONS,
    "trained_tokens": (1, 2, 3),
}

CASES = [
    of_optimizers("float32"),
    of_optimizers("bfloat16"),
    of_model("dense", "float32", {"accumulation_steps": 2}),
    of_model("dense", "bfloat16", {}, JOINED),
    of_model("packed", "float16", PACKED | QWEN2, JOINED, VARLEN),
    of_model("packed", "bfloat16", PACKED | UNTIED, JOINED, VARLEN),
    of_model("moe", "float32", MOE),
    of_model("moe", "bfloat16", MOE | ALL_EXPERTS, JOINED, GROUPED),
    of_model("latent", "float32", LATENT | BIASED_ROUTER),
    of_model("latent", "bfloat16", LATENT | PACKED, VARLEN),
    of_model("recompute-full", "float32", {"recompute": "full"}),
    of_model("recompute-selective", "bfloat16", PACKED | {"recompute": "selective"}, VARLEN),
    of_model("lora", "float32", LORA),
    of_model("qlora", "bfloat16", LORA | {"quantize": "nf4"}, VARLEN),
    of_model("dpo", "float32", PACKED | {"stage": "dpo"}),
    of_model("grpo", "float32", PACKED | {"stage": "grpo", "temperature": 0.7}),
    of_model(
        "teacher", "float32", {"teacher": {"dim": 64, "n_layers": 1, "vocab_size": 1150}, "distill_temperature": 2}
    ),
]
