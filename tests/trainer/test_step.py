"""`train_step` by itself, with no run folder."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from minilm import Batch, Config, Decoder
from minilm.batch import IGNORE, counted
from minilm.config.spec import resolve
from minilm.runtime.group import Runtime, job_size
from minilm.trainer.build import build_state
from minilm.trainer.guard import Verdict
from minilm.trainer.step import train_step
from tests.helpers import TINY, randomise, succeed, whole

CONFIG = Config(**TINY | {"batch_size": 2}, global_batch_size=8, vocab_size=100, grad_clip=0)


def unevenly_masked():
    """Of eight sequences the first two have no target at all, and the others more and more."""
    ids = torch.randint(100, (8, 33), generator=torch.Generator().manual_seed(0))
    hidden = torch.arange(32) < torch.tensor([32, 32, 30, 25, 16, 9, 1, 0])[:, None]
    return counted(Batch(ids[:, :-1], ids[:, 1:].masked_fill(hidden, IGNORE)))


def random_state(config):
    spec = resolve(config, job_size())
    state = build_state(spec, Runtime("cpu", layout=spec.layout))
    randomise(state.model.module)
    return state


def one_step(config):
    state = random_state(config)
    own = unevenly_masked().split(8 // state.spec.layout.dp)[state.runtime.dp_rank]
    result = train_step(state, own)
    patched = [name for name, module in state.model.module.named_modules() if "forward" in vars(module)]
    return result.totals["loss"], {name: whole(p.grad) for name, p in state.model.parameters.items()}, patched


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [(1, {}), (2, {}), (2, {"parallel": "fsdp"}), (2, {"tp": 2}), (2, {"cp": 2}), (2, {"pp": 2})],
    ids=str,
)
def test_the_loss_is_the_mean_over_all_targets_however_unevenly_they_lie(world_size, layout):
    plain, batch = randomise(Decoder(CONFIG)), unevenly_masked()
    expected = F.cross_entropy(plain(batch.tokens).flatten(0, 1), batch.targets.flatten(), ignore_index=IGNORE)
    expected.backward()
    for loss, gradients, patched in succeed(world_size, one_step, replace(CONFIG, **layout)):
        assert loss == pytest.approx(expected.item(), rel=1e-5) and not patched
        for name, gradient in gradients.items():
            torch.testing.assert_close(gradient, plain.get_parameter(name).grad, atol=1e-6, rtol=1e-4)


def test_steps_learn_and_write_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = random_state(CONFIG)
    losses = [train_step(state, unevenly_masked()).totals["loss"] for _ in range(6)]
    assert state.step == 6 and losses[-1] < losses[0] - 1 and not list(tmp_path.iterdir())


def test_without_an_update_the_weights_stay():
    state = random_state(CONFIG)
    first, again = (train_step(state, unevenly_masked(), update=False) for _ in range(2))
    assert first.verdict is Verdict.PASSED and first.totals == again.totals


def test_another_objective_has_its_own_figures_added_up():
    def doubled(sums, batch):
        loss = 2 * sums["cross_entropy"] / batch.counts.targets
        return loss, {"loss": loss, "targets": (batch.targets != IGNORE).sum()}

    batch = unevenly_masked()
    plain, other = (
        train_step(random_state(CONFIG), batch),
        train_step(replace(random_state(CONFIG), objective=doubled), batch),
    )
    assert other.totals["targets"] == batch.counts.targets == 111
    assert (other.totals["loss"], other.grad_norm) == pytest.approx((2 * plain.totals["loss"], 2 * plain.grad_norm))
