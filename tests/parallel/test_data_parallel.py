from dataclasses import replace

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from minilm import Trainer
from minilm.data.order import BlockCorpus
from tests.helpers import column, ddp_of, documents, fit, succeed, write_jsonl


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "dtype"), [("fsdp", "bfloat16"), ("fsdp", "float16"), ("ddp", "bfloat16")])
def test_mixed_precision_from_the_same_initial_weights(make_config, parallel, dtype):
    plain = fit(make_config("plain", dtype=dtype, use_moe=True))
    other = make_config(dtype=dtype, use_moe=True, parallel=parallel, batch_size=2)
    succeed(2, fit, other)
    assert column(other, "loss") == pytest.approx(column(plain, "loss"), rel=1e-2)


def count_reductions(config):
    trainer, reduced = Trainer(config), []

    def hook(group, bucket):
        reduced.append(bucket.buffer().numel())
        return allreduce_hook(group, bucket)

    ddp_of(trainer).register_comm_hook(None, hook)
    trainer.fit()
    return sum(reduced) / sum(parameter.numel() for parameter in trainer.model.parameters())


def test_ddp_communicates_once_per_step(make_config):
    assert succeed(2, count_reductions, make_config(accumulation_steps=3, max_steps=4)) == [4, 4]


def local_share(config):
    parameters = list(Trainer(config).model.parameters())
    return sum(p.to_local().numel() for p in parameters) / sum(p.numel() for p in parameters)


def test_fsdp_holds_a_share_of_the_weights(make_config):
    assert succeed(2, local_share, make_config(parallel="fsdp")) == [0.5, 0.5]


def windows_tokenised(config):
    numbers, windows = [], BlockCorpus.windows
    BlockCorpus.windows_per_epoch = 7
    BlockCorpus.windows = lambda *args: (
        numbers.append(round(7 * each.progress) - 1) or each for each in windows(*args)
    )
    fit(config)
    return sorted(numbers)


@pytest.mark.parametrize("name", ["uneven.jsonl", "book.txt"])
def test_ranks_share_the_tokenising_and_meet_the_end_together(make_config, tmp_path, name):
    texts = [" ".join(documents(100, seed=1)), *documents(60)]
    if name == "book.txt":
        (tmp_path / name).write_text("\n".join(texts), encoding="utf-8")
    else:
        write_jsonl(tmp_path / name, texts)
    plain = make_config("plain", data_path=tmp_path / name, max_steps=None, global_batch_size=8)
    other = replace(plain, out_dir=tmp_path / "other")
    assert succeed(1, windows_tokenised, plain) == [list(range(7))]
    assert succeed(2, windows_tokenised, other) == [[0, 2, 4, 6], [1, 3, 5]]
    torch.testing.assert_close(column(other, "loss"), column(plain, "loss"), rtol=1e-3, atol=0)
