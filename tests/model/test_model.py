from operator import itemgetter

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.flop_counter import FlopCounterMode

from minilm import Config
from minilm.batch import IGNORE, Batch
from minilm.config.hardware import Hardware
from minilm.model.attention import KVCache
from minilm.model.decoder import Decoder
from minilm.model.layers import Kernels, use_kernels
from minilm.model.loss import ChunkedCrossEntropy
from minilm.pretrained.huggingface import to_config
from tests.helpers import TINY, randomise

TOKENS = torch.randint(100, (3, 24), generator=torch.Generator().manual_seed(0))
KINDS = pytest.mark.parametrize("kind", [{}, {"use_moe": True, "n_shared_experts": 1}], ids=["dense", "moe"])
PATHS = pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])


def build(fast=True, dtype=torch.float32, **changes):
    kernels = Kernels.fastest(Hardware("cpu"), "float32") if fast else Kernels(fused_attention=False)
    model = Decoder(Config(**TINY | changes, vocab_size=100))
    model.compute_dtype = dtype
    use_kernels(model, kernels)
    return randomise(model)


def chunked_loss(*args):
    use_kernels(loss := ChunkedCrossEntropy(), Kernels(logits_at_once=1))
    return loss(*args)


def gradients(model, loss):
    return dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, list(model.parameters())), strict=True))


def twin_in_transformers(family, model):
    shape, weights = model.config, model.state_dict()
    settings = to_config(shape)
    assert settings["model_type"] == family
    if shape.use_moe:
        settings["experts_implementation"] = "eager"
        for prefix in (f"layers.{index}.mlp.experts." for index in range(shape.n_layers)):
            halves = [weights.pop(prefix + name) for name in ("gate_proj", "up_proj")]
            weights[prefix + "gate_up_proj"] = torch.cat(halves, dim=1)
    twin = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    head = weights.pop("lm_head.weight", weights["embed_tokens.weight"])
    twin.load_state_dict({f"model.{name}": weight for name, weight in weights.items()} | {"lm_head.weight": head})
    return twin.eval()


@PATHS
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {}),
        ("qwen3", {"tie_embeddings": False, "rope_theta": 1e6, "n_kv_heads": 1}),
        ("qwen3_moe", {"use_moe": True}),
        ("qwen3_moe", {"use_moe": True, "experts_per_token": 1, "ffn_dim": 50}),
        ("llama", {"qk_norm": False}),
        ("qwen2", {"qk_norm": False, "qkv_bias": True}),
    ],
)
def test_logits_and_gradients_match_transformers(family, changes, fast):
    model = build(fast, **changes)
    twin = twin_in_transformers(family, model)
    expected = twin(TOKENS, labels=TOKENS)
    torch.testing.assert_close(model(TOKENS), expected.logits, atol=1e-4, rtol=0)

    loss = model(TOKENS[:, :-1], TOKENS[:, 1:])["cross_entropy"] / TOKENS[:, 1:].numel()
    ours, theirs = gradients(model, loss), gradients(twin, expected.loss)
    torch.testing.assert_close(loss, expected.loss)
    for name in ours.keys() & {name.removeprefix("model.") for name in theirs}:
        torch.testing.assert_close(ours[name], theirs.get(name, theirs.get(f"model.{name}")), atol=1e-5, rtol=1e-4)


@KINDS
def test_fast_paths_give_the_plain_gradients(kind):
    fast, plain = (
        gradients(model, sum(itemgetter("cross_entropy", "imbalance")(model(TOKENS, TOKENS.roll(1)))) / 72)
        for model in (build(True, **kind), build(False, **kind))
    )
    torch.testing.assert_close(fast, plain, atol=1e-6, rtol=1e-4)
    assert all(gradient.abs().max() > 0 for gradient in fast.values())


@pytest.mark.parametrize("positions", [None, torch.arange(301).expand(2, -1) % 120], ids=["causal", "documents"])
def test_attention_in_blocks_gives_the_plain_gradients(positions):
    tokens = torch.randint(100, (2, 301), generator=torch.Generator().manual_seed(0))
    with torch.profiler.profile() as profile:
        fast, plain = (
            gradients(model, model(tokens, tokens.roll(1), positions)["cross_entropy"] / 602)
            for model in (build(True), build(False))
        )
    torch.testing.assert_close(fast, plain, atol=1e-6, rtol=1e-4)
    assert sum(event.name.endswith("flash_attention_for_cpu") for event in profile.events()) == 2 * 4


@KINDS
@PATHS
def test_keeping_less_repeats_no_matmul(kind, fast):
    model = build(fast, **kind)
    once = dict.fromkeys([torch.ops.aten.mm, torch.ops.aten._grouped_mm, torch.ops.aten.bmm], lambda *_, **__: 1)
    once[torch.ops.aten._scaled_dot_product_flash_attention_for_cpu] = lambda *_, **__: 0
    once[torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward] = lambda *_, **__: 0
    with FlopCounterMode(display=False, custom_mapping=once) as counter:
        loss = model(TOKENS).sum()
        forward = counter.get_total_flops()
        loss.backward()
    assert counter.get_total_flops() == 3 * forward > 0


def test_a_hook_on_the_down_projection_runs_once():
    model, calls = build(), []
    model.layers["0"].mlp.down_proj.register_forward_pre_hook(lambda *_: calls.append(1))
    model(TOKENS).sum().backward()
    assert calls == [1]


def test_the_loss_of_a_hopeless_target_is_finite():
    hidden, weight, targets = torch.ones(1, 1, 1), torch.tensor([[300.0], [0.0]]), torch.ones(1, 1, dtype=torch.long)
    assert chunked_loss(hidden, weight, Batch(targets, targets)) == 300


@KINDS
@PATHS
def test_cache_changes_nothing(kind, fast):
    model = build(fast, **kind)
    cache = [KVCache() for _ in model.layers]
    parts = [model(part, cache=cache) for part in TOKENS.split([5, 1, 1, 7, 10], dim=1)]
    torch.testing.assert_close(torch.cat(parts, dim=1), model(TOKENS), atol=1e-5, rtol=0)


@KINDS
@PATHS
def test_a_later_token_never_changes_an_earlier_logit(kind, fast):
    model, changed = build(fast, **kind), TOKENS.clone()
    changed[:, 10:] = (changed[:, 10:] + 1) % 100
    torch.testing.assert_close(model(changed)[:, :10], model(TOKENS)[:, :10], atol=2e-6, rtol=0)
    assert not torch.allclose(model(changed)[:, 10], model(TOKENS)[:, 10], atol=1e-2)


@PATHS
def test_masked_documents_are_as_if_alone(fast):
    model, lengths = build(fast), [7, 1, 16]
    positions = torch.cat([torch.arange(length) for length in lengths]).expand(3, -1)
    alone = torch.cat([model(document) for document in TOKENS.split(lengths, dim=1)], dim=1)
    torch.testing.assert_close(model(TOKENS, positions=positions), alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize("positions", [None, torch.arange(24).expand(3, -1) % 10])
def test_attention_stays_on_the_fused_kernel(positions):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):  # no fallback allowed
        assert build()(TOKENS, positions=positions).isfinite().all()


def test_chunked_loss_equals_cross_entropy():
    torch.manual_seed(0)
    hidden, weight = torch.randn(2, 350, 16, requires_grad=True), torch.randn(50, 16, requires_grad=True)
    targets = torch.randint(50, (2, 350))
    targets[1, 200:] = IGNORE
    ours = chunked_loss(hidden, weight, Batch(targets, targets))
    plain = F.cross_entropy((hidden @ weight.T).flatten(0, 1), targets.flatten(), reduction="sum")
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(loss / 7, [hidden, weight]) for loss in (ours, plain)))


def test_experts_match_a_loop_over_tokens():
    moe = build(use_moe=True, n_shared_experts=2, experts_per_token=3).layers["0"].mlp
    x, experts = torch.randn(1, 9, 32, generator=torch.Generator().manual_seed(0)), moe.experts
    expected = moe.shared_experts(x)[0].clone()
    for index, token in enumerate(x[0]):
        weights, chosen = (moe.gate.weight @ token).softmax(0).topk(3)
        for weight, e in zip(weights / weights.sum(), chosen, strict=True):
            hidden = F.silu(experts.gate_proj[e] @ token) * (experts.up_proj[e] @ token)
            expected[index] += weight * (experts.down_proj[e] @ hidden)
    torch.testing.assert_close(moe(x)[0][0], expected)


def test_imbalance_is_one_when_even_and_the_expert_count_when_collapsed():
    moe = build(use_moe=True, experts_per_token=1).layers["0"].mlp
    moe.gate.weight.data = 50 * torch.eye(4, 32)
    even, collapsed = torch.eye(4, 32), torch.eye(4, 32)[[2, 2, 2, 2]]
    assert moe(torch.stack([even, collapsed]))[1].imbalance().tolist() == pytest.approx([1, 4])


def test_top_1_routing_trains_the_router():
    model = build(use_moe=True, experts_per_token=1)
    assert gradients(model, model(TOKENS, TOKENS)["cross_entropy"])["layers.0.mlp.gate.weight"].abs().max() > 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_computes_in_half_and_gives_float32_gradients(dtype):
    half, full = build(dtype=dtype), build()
    assert half(TOKENS).dtype == dtype
    ours, exact = (gradients(model, model(TOKENS, TOKENS.roll(1))["cross_entropy"]) for model in (half, full))
    for name, gradient in ours.items():
        assert gradient.dtype == torch.float32
        assert (gradient - exact[name]).norm() < 0.08 * exact[name].norm()
