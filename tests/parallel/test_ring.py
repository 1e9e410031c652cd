"""Ring attention's blocks and kernels. `test_layouts.py` trains with it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from minilm.batch import Batch
from minilm.model.attention import document_mask, plain_attention
from minilm.model.layers import Kernels
from minilm.parallel.partial_attention import choose_kernel
from minilm.parallel.ring import Documents, blocks, chunks_of


def seen_by_rank(documents, rows, ranks, size):
    """How often each rank's blocks cover each pair of a query and a key, [ranks, rows, time, time]."""
    time = 2 * ranks * size
    places = [torch.arange(time).view(-1, size)[list(chunks_of(rank, ranks))].flatten() for rank in range(ranks)]
    seen = torch.zeros(ranks, rows, time, time, dtype=torch.long)
    for rank in range(ranks):
        for source in range(ranks):
            for (row, _, at), (_, _, to), is_causal in blocks(documents, rank, source, ranks, 2 * size):
                queries, keys = places[rank][at], places[source][to]
                covered = torch.ones(len(queries), len(keys), dtype=torch.long)
                assert covered.numel() and (not is_causal or len(queries) == len(keys))
                seen[rank, row, queries[:, None], keys] += covered.tril() if is_causal else covered
    return seen


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(2, 4), st.integers(1, 5), st.integers(1, 3), st.data())
def test_the_blocks_are_exactly_what_the_mask_allows(ranks, size, rows, data):
    time = 2 * ranks * size
    positions = torch.ones(rows, time, dtype=torch.long)
    for row in positions:
        row[sorted(data.draw(st.sets(st.integers(0, time - 1), max_size=5)))] = 0
    documents = Documents(Batch(positions, positions, positions).document_lengths())
    assert torch.equal(seen_by_rank(documents, rows, ranks, size).sum(dim=0), document_mask(positions)[:, 0].long())


def test_every_rank_has_the_same_work():
    seen = seen_by_rank(None, 2, ranks=4, size=3)
    assert torch.equal(seen.sum(dim=0), torch.ones(2, 24, 24, dtype=torch.long).tril())
    assert seen.sum(dim=(1, 2, 3)).tolist() == [2 * 24 * 25 // 2 // 4] * 4


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "kernels", [Kernels(chunked_attention=True), Kernels(fused_attention=False)], ids=["cpu", "plain"]
)
def test_a_kernel_has_the_output_and_gradients_of_plain_attention(kernels, is_causal):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 7, 8, requires_grad=True) for heads in (6, 2, 2))
    mask, grad = None if is_causal else torch.ones(7, 7, dtype=torch.bool), torch.randn(2, 6, 7, 8)
    expected = plain_attention(q, k.repeat_interleave(3, dim=1), v.repeat_interleave(3, dim=1), mask)
    kernel = choose_kernel(kernels, 8)
    with torch.no_grad():
        out, lse = kernel.forward(q, k, v, is_causal)
        gradients = kernel.backward(grad, q, k, v, out, lse, is_causal)
    torch.testing.assert_close((out, *gradients), (expected, *torch.autograd.grad(expected, (q, k, v), grad)))
