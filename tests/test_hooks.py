"""A researcher's own model, optimizer and loss."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from minilm import InputError, Trainer, load
from minilm.model.foreign import cross_entropy
from tests.helpers import column, curve, fit, succeed


class Counting(nn.Module):
    """Its logits depend on a buffer, which a resume must bring back."""

    def __init__(self, config):
        super().__init__()
        self.embed, self.head = nn.Embedding(config.vocab_size, 24), nn.Linear(24, config.vocab_size)
        self.layers = nn.ModuleList(nn.Linear(24, 24) for _ in range(2))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens):
        self.calls += self.training
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return self.head(x) * (1 + self.calls.item() / 20)


def fit_own(config):
    Trainer(config, model_fn=Counting).fit()
    return config


def test_an_own_model_learns_and_resumes_exactly(make_config):
    whole, halves = fit_own(make_config("whole")), make_config("halves")
    fit_own(replace(halves, stop_step=5))
    assert curve(fit_own(halves)) == curve(whole)
    assert column(whole, "loss")[-1] < column(whole, "loss")[0] - 0.5
    with pytest.raises(InputError, match="model of your own"):
        load(whole.out_dir)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_an_own_model_on_two_ranks_gives_the_same_curve(make_config, parallel):
    plain, other = fit_own(make_config("plain")), make_config(batch_size=2, parallel=parallel, recompute="full")
    succeed(2, fit_own, replace(other, stop_step=5))
    succeed(2, fit_own, other)
    assert column(other, "loss") == pytest.approx(column(plain, "loss"), rel=1e-3)


def test_an_own_loss_trains_and_evaluation_stays_plain(make_config):
    plain, doubled = fit(make_config("plain", grad_clip=0)), make_config(grad_clip=0)
    Trainer(doubled, loss_fn=lambda logits, batch: 2 * cross_entropy(logits, batch)).fit()
    # Neither optimizer notices a gradient's scale.
    assert column(doubled, "loss") == pytest.approx([2 * loss for loss in column(plain, "loss")], rel=1e-3)
    assert curve(doubled)[-1]["val_loss"] == pytest.approx(curve(plain)[-1]["val_loss"], rel=1e-3)


def test_an_own_optimizers_groups_follow_the_schedule_in_proportion(make_config):
    made = []

    def optimizer_fn(model, config):
        first, *others = model.parameters()
        made.append(torch.optim.SGD([{"params": [first], "lr": 0.5}, {"params": others}], config.learning_rate))
        return made[0]

    for stats in Trainer(make_config(learning_rate=0.1), optimizer_fn=optimizer_fn).steps():
        assert [group["lr"] for group in made[0].param_groups] == pytest.approx([5 * stats.lr, stats.lr])


@pytest.mark.parametrize(
    ("hooks", "changes", "message"),
    [
        ({"model_fn": lambda _: None}, {}, "must give an nn.Module"),
        ({"model_fn": lambda _: nn.Linear(2, 2, device="meta")}, {}, "meta device"),
        ({"model_fn": Counting}, {"document_mask": True}, "document_mask"),
        ({"model_fn": lambda _: nn.Embedding(300, 300)}, {"recompute": "full"}, "no blocks"),
        ({"optimizer_fn": lambda *_: None}, {}, "must give an optimizer"),
    ],
)
def test_bad_hooks(make_config, hooks, changes, message):
    with pytest.raises(InputError, match=message):
        Trainer(make_config(**changes), **hooks)
