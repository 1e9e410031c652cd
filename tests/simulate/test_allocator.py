import gzip
import json
from bisect import bisect_right

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.torch_version import TorchVersion

from minilm.config.hardware import MIB, Hardware
from minilm.simulate.allocator import CachingAllocator, ExpandableAllocator
from minilm.simulate.tracker import Allocation, Ledger


def restore(trace):
    """The allocator as it was when the recording began, and its live blocks by address."""
    allocator, live = CachingAllocator(), {}
    segments = sorted(trace["segments"], key=lambda each: each["address"])
    rests = [allocator.add_segment(each["size"], each["address"], (each["stream"], each["small"])) for each in segments]
    gaps, starts = [], [each["address"] for each in segments]
    blocks = sorted(trace["live"])
    for (address, requested), (following, _) in zip(blocks, [*blocks[1:], (2**63, 0)], strict=True):
        block = rests[index := bisect_right(starts, address) - 1]
        if block.address < address:
            gaps.append(allocator.take(block, address - block.address))
            block = block.after
        size = -(-requested // 512) * 512
        is_unsplit = not segments[index]["small"] and following - address - size <= MIB
        live[address] = allocator.take(block, min(following - address, block.size) if is_unsplit else size)
        rests[index] = block.after
    for gap in gaps:
        allocator.free(gap)
    return allocator, live


@pytest.mark.parametrize(
    ("length", "allocated", "reserved"), [(128, 6701, 6900), (256, 8691, 8836), (1024, 23092, 24012)]
)
def test_every_address_of_a_real_cuda_trace(real_text, length, allocated, reserved):
    trace = json.loads(gzip.decompress((real_text.parent / f"fixtures/cuda-trace-{length}.json.gz").read_bytes()))
    (allocator, live), peak = restore(trace), 0
    for action, address, requested, stream in trace["events"]:
        if action == "alloc":
            live[address] = allocator.allocate(requested, stream)
            assert live[address].address == address
        else:
            allocator.free(live.pop(address))
        peak = max(peak, allocator.allocated)
    assert (round(peak / MIB), allocator.peak_reserved / MIB) == (allocated, reserved)


@pytest.mark.parametrize(
    ("requested", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),
    ],
)
def test_the_size_of_a_new_segment(requested, allocated, reserved):
    allocator = CachingAllocator()
    allocator.allocate(requested)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_streams_do_not_share_their_caches():
    allocator = CachingAllocator()
    for stream in (0, 1, 0):
        allocator.free(allocator.allocate(30 * MIB, stream))
    assert allocator.reserved == 60 * MIB


@pytest.mark.parametrize(("pinned", "needed"), [(False, 70), (True, 100)])
def test_a_full_device_releases_only_wholly_free_segments(pinned, needed):
    allocator = CachingAllocator(capacity=80 * MIB)
    allocator.free(allocator.allocate(30 * MIB))
    if pinned:
        allocator.allocate(2 * MIB)
    allocator.allocate(70 * MIB)
    assert (allocator.peak_reserved, allocator.retries) == (needed * MIB, 1)


@pytest.mark.parametrize(("kind", "reserved"), [(CachingAllocator, 30 + 50 + 70), (ExpandableAllocator, 80)])
def test_expandable_segments_grow_in_place(kind, reserved):
    allocator = kind()
    for size in (30, 50, 70):
        allocator.free(allocator.allocate(size * MIB))
    assert allocator.peak_reserved == reserved * MIB


@pytest.mark.parametrize(("capacity", "needed"), [(1000, 220), (150, 150), (100, 120)])
def test_a_full_device_unmaps_free_pages(capacity, needed):
    allocator = ExpandableAllocator(capacity * MIB)
    hole = allocator.allocate(100 * MIB)
    allocator.allocate(2 * MIB)
    allocator.free(hole)
    allocator.allocate(110 * MIB)
    assert (allocator.peak_reserved, allocator.retries > 0) == (needed * MIB, capacity < 220)


@pytest.mark.parametrize("kind", [CachingAllocator, ExpandableAllocator])
@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.one_of(st.none(), st.integers(1, MIB), st.integers(1, 50 * MIB)), max_size=60))
def test_blocks_never_overlap_and_all_comes_back(kind, actions):
    allocator, live = kind(), []
    for size in actions:
        if size:
            live.append(allocator.allocate(size))
        elif live:
            allocator.free(live.pop(len(live) // 2))
        assert sum(block.size for block in live) == allocator.allocated <= allocator.reserved
        for a in live:
            assert not any(
                b is not a and b.pool == a.pool and a.address <= b.address < a.address + a.size for b in live
            )


@pytest.mark.parametrize(("version", "reserved"), [("2.11.0+cu130", 24 + 48 + 48), ("2.12.0", 24 + 48)])
def test_which_of_two_equal_free_blocks_is_taken_depends_on_the_release(monkeypatch, version, reserved):
    """Before 2.12 it is the newer segment's, as on an H100. Here that splits what the last request needs whole."""
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    older, half, other_half, small, large, whole = (Allocation(size * MIB) for size in (24, 24, 24, 24, 48, 48))
    # An allocation's first entry makes it, and its second frees it.
    entries = ["data", older, large, large, half, other_half, older, half, small, other_half, whole]
    memory = Ledger(entries).read(0, Hardware("cuda"), None, expandable=False)
    assert memory.peak_reserved_bytes == reserved * MIB
