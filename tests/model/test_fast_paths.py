"""What a GPU or the compiler takes, against the plain path. Kernels that a CPU lacks have a stand-in."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from minilm import Attention, Config, Decoder, Muon, Trainer
from minilm.batch import Batch, counted
from minilm.config.hardware import Hardware
from minilm.config.model import model_config
from minilm.config.spec import NEW_RUNS
from minilm.model.attention import document_mask, document_offsets, variable_length_attention
from minilm.model.layers import Kernels, use_kernels
from minilm.model.moe import Experts
from minilm.optim.compiled import compiled_stages
from tests.helpers import TINY, column, fit
from tests.model.test_model import TOKENS, build, gradients


@pytest.fixture
def graphs():
    """Gets each forward and backward graph, as divided for inductor. They run without the minutes that it takes."""
    found = []

    def keep(graph, _inputs):
        found.append([str(node.target) for node in graph.graph.nodes])
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)
    with torch.compiler.set_stance(force_backend=backend):
        yield found
    torch.compiler.reset()


def compiled(model, **kernels):
    use_kernels(model, replace(model.loss.kernels, **kernels))
    for block in model.layers.values():
        block.forward = torch.compile(block.forward, dynamic=False, fullgraph=True)
    return model


def count(graphs, operation):
    return sum(name.startswith(f"aten.{operation}") for graph in graphs for name in graph)


def assert_like_gradients(fast, plain, tokens=TOKENS, positions=None, within=0.03):
    ours, theirs = (
        gradients(model, model(tokens, tokens.roll(1), positions)["cross_entropy"]) for model in (fast, plain)
    )
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() < within * gradient.norm(), name


@pytest.fixture
def float32_products():
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    library.impl("addmm.dtype_out", lambda x, a, b, _, out: torch.addmm(x, a.float(), b.float(), out=out), "CPU")
    yield
    library._destroy()


@pytest.mark.parametrize("changes", [{}, {"qkv_bias": True, "qk_norm": False, "head_dim": 16}], ids=["qwen3", "qwen2"])
def test_joined_projections_give_the_plain_gradients_in_fewer_matmuls(graphs, float32_products, changes):
    fast = compiled(build(dtype=torch.float16, **changes), joined_projections=True)
    assert_like_gradients(fast, build(False, **changes), within=0.01)
    assert count(graphs, "mm.") == 3 * 4


@pytest.mark.parametrize("qk_norm", [True, False])
def test_joined_projections_keep_no_more_for_the_backward_pass(graphs, float32_products, qk_norm):
    def bytes_kept(model):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(TOKENS, TOKENS)
        return sum(sizes.values())

    joined, apart = (
        bytes_kept(compiled(build(dtype=torch.float16, qk_norm=qk_norm), joined_projections=join))
        for join in (True, False)
    )
    assert joined <= apart


def test_a_loss_with_float32_products_gives_the_plain_gradients(float32_products):
    fast = build(dtype=torch.float16, tie_embeddings=False)
    use_kernels(fast, Kernels(float32_products=True, logits_at_once=1))
    assert_like_gradients(fast, build(False, tie_embeddings=False), within=0.01)


def test_a_projection_with_a_hook_is_not_joined_away(graphs, float32_products):
    fast, plain = build(dtype=torch.float16), build(False)
    for model in (fast, plain):
        for block in model.layers.values():
            block.self_attn.v_proj.register_forward_hook(lambda _module, _inputs, output: -output)
    assert_like_gradients(compiled(fast, joined_projections=True), plain, within=0.01)


def test_compiled_experts_repeat_no_matmul(graphs):
    kind = {"use_moe": True, "dtype": torch.bfloat16, "experts_per_token": 4}  # rounding cannot change the choice
    assert_like_gradients(compiled(build(**kind)), build(False, **kind), within=0.06)
    assert count(graphs, "_grouped_mm") == 3 * 3


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([0, 1, 64]) | st.integers(0, 700), min_size=4, max_size=4))
def test_padded_experts_give_the_loops_outputs_and_gradients(counts):
    torch.manual_seed(0)
    experts = Experts(model_config(Config(dim=16, ffn_dim=24, use_moe=True)))
    x = torch.randn(sum(counts), 16, requires_grad=True)

    def results(kernels):
        use_kernels(experts, kernels)
        out = experts(x, torch.tensor(counts))
        return out, torch.autograd.grad(out.sum() + out.square().sum(), [x, *experts.parameters()])

    padded = results(Kernels(grouped_experts=True, padded_experts=True))
    torch.testing.assert_close(padded, results(Kernels()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("length", [24, 301])
@pytest.mark.parametrize("masked", [False, True])
def test_a_cpus_attention_in_bfloat16_gives_the_plain_gradients(graphs, length, masked):
    tokens = torch.randint(100, (2, length), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(length).expand(2, -1) % 17 if masked else None
    for fast in (build(dtype=torch.bfloat16), compiled(build(dtype=torch.bfloat16))):
        assert_like_gradients(fast, build(False), tokens, positions, within=0.08)
    assert graphs and not count(graphs, "_scaled_dot_product")


def test_compiled_muon_takes_the_plain_steps_and_is_compiled_once(graphs):
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(24, 40), (24, 40), (3, 40, 24)]]
    plain, fast = ([torch.nn.Parameter(each.clone()) for each in start] for _ in range(2))
    optimizers = [Muon(each, weight_decay=0.3, _recipe=NEW_RUNS) for each in (plain, fast)]
    optimizers[1]._stages, made = compiled_stages(), []
    for step in range(4):
        for first, second in zip(plain, fast, strict=True):
            first.grad = second.grad = torch.randn_like(first)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            optimizer.step()
        made.append(len(graphs))
    torch.testing.assert_close(fast, plain, atol=1e-5, rtol=0)
    assert made == [6] * 4


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.booleans(), min_size=9, max_size=9), min_size=1, max_size=6), st.integers(1, 3))
def test_offsets_say_what_the_mask_says(starts, size):
    positions = (~torch.tensor(starts)).long()  # only the zeros matter
    for part in counted(Batch(positions, positions, positions)).split(size):
        offsets = document_offsets(part.positions, sum(map(len, part.documents))).starts.tolist()
        within = torch.block_diag(*(torch.ones(end - start, end - start).tril() for start, end in pairwise(offsets)))
        assert within.bool().equal(torch.block_diag(*document_mask(part.positions)[:, 0]))
        assert offsets == document_offsets(part.positions).starts.tolist() == sorted(set(offsets))


@pytest.fixture
def varlen_calls(monkeypatch):
    """The CPU passes for a device with FlashAttention."""
    calls = []

    def one_by_one(q, k, v, starts, key_starts, longest, longest_key, window_size, enable_gqa=False):
        assert starts.dtype == torch.int32 and starts.equal(key_starts) and window_size == (-1, 0)
        assert starts.diff().max() <= longest == longest_key and (enable_gqa or q.shape == k.shape)
        calls.append(len(starts))
        documents = zip(*(each.transpose(0, 1).split(starts.diff().tolist(), 1) for each in (q, k, v)), strict=True)
        outs = [F.scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True) for each in documents]
        return torch.cat(outs, dim=1).transpose(0, 1)

    monkeypatch.setattr("minilm.model.attention.varlen_attn", one_by_one)
    monkeypatch.setattr("minilm.model.attention.attention_by_document", lambda *a: variable_length_attention(*a[:4]))
    monkeypatch.setattr(Hardware, "has_flash_attention", lambda *_: True)
    return calls


@pytest.mark.parametrize("shares_heads", [True, False])
def test_variable_length_attention_gives_the_masks_gradients(varlen_calls, monkeypatch, shares_heads):
    monkeypatch.setattr("minilm.model.attention._VARLEN_SHARES_HEADS", shares_heads)
    positions = torch.stack([torch.arange(24) % 7, torch.arange(24), (5 + torch.arange(24)) % 9])
    assert_like_gradients(build(), build(False), positions=positions, within=1e-4)
    assert varlen_calls == [4 + 1 + 4 + 1] * 2


def test_a_run_by_offsets_has_the_curve_of_one_by_masks(make_config, varlen_calls):
    packed = {"document_mask": True, "batch_size": 2, "accumulation_steps": 2, "max_steps": 5}
    masks = fit(make_config("masks", use_flash_attn=False, **packed))
    assert not varlen_calls
    offsets = fit(make_config("offsets", **packed))
    assert len(set(varlen_calls)) > 1
    assert column(offsets, "grad_norm") == pytest.approx(column(masks, "grad_norm"), rel=1e-4)


def test_a_researchers_attention_still_gets_a_boolean_mask(make_config, varlen_calls):
    seen = set()

    class Own(Attention):
        def attend(self, q, k, v, mask):
            seen.add((mask.dtype, mask.shape[1:]))
            return super().attend(q, k, v, mask)

    Trainer(make_config(document_mask=True, max_steps=1), model_fn=lambda config: Decoder(config, attention=Own)).fit()
    assert seen == {(torch.bool, (1, 32, 32))} and not varlen_calls


@pytest.mark.parametrize(("generation", "grouped"), [(7, False), (8, False), (9, True), (10, True), (12, False)])
def test_only_cards_with_a_grouped_kernel_are_given_grouped_matmuls(generation, grouped):
    assert Kernels.fastest(Hardware("cuda", generation > 7, generation), "bfloat16").grouped_experts == grouped


def test_a_build_without_flash_attention_gets_repeated_heads_and_a_mask():
    kernels = Kernels.fastest(Hardware("cuda", True, 8, built_with_flash=False), "bfloat16")
    assert not kernels.shared_heads and not kernels.variable_length


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("dim", [128, 768, 2048, 8192])
def test_the_first_loss_is_near_a_uniform_guess_at_any_width(dim, tied):
    narrow = {"dim": dim, "n_layers": 1, "head_dim": 8, "ffn_dim": 8, "tie_embeddings": tied, "vocab_size": 500}
    tokens = torch.randint(500, (16, 33), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        loss = Decoder(Config(**TINY | narrow))(tokens[:, :-1], tokens[:, 1:])["cross_entropy"] / (16 * 32)
    assert abs(loss - torch.tensor(500).log()) < 0.4
