"""A researcher's own model, optimizer and loss."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from minilm import Attention, Block, Decoder, InputError, PackedDataset, Trainer, dry_run, load
from minilm.model.foreign import Scored, cross_entropy
from tests.helpers import column, curve, fit, rank, succeed
from tests.test_simulation import transformers_model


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


class Gated(Attention):
    """It has a layer of PyTorch's, which casts nothing by itself, and a parameter with a start of its own."""

    def __init__(self, config):
        super().__init__(config)
        self.mix, self.strength = nn.Linear(config.dim, config.dim), nn.Parameter(torch.full([1], 0.7))

    def forward(self, x, rotary, mask, cache):
        return self.strength * super().forward(x, rotary, mask, cache) * self.mix(x).sigmoid()


class SideBySide(Block):
    def forward(self, x, rotary, mask, cache):
        normed = self.input_layernorm(x)
        return x + self.self_attn(normed, rotary, mask, cache) + self.mlp(self.post_attention_layernorm(x))


def gated(config):
    return Decoder(config, attention=Gated)


def side_by_side(config):
    return Decoder(config, block=SideBySide)


def fit_with(config, **hooks):
    Trainer(config, **hooks).fit()
    return config


@pytest.mark.parametrize(
    ("model_fn", "parallel"), [(gated, "ddp"), (side_by_side, "fsdp"), (transformers_model, "fsdp")]
)
def test_an_own_layer_keeps_mixed_precision_sharding_and_resuming(make_config, model_fn, parallel):
    plain = fit_with(make_config("plain", max_steps=6), model_fn=model_fn)
    other = make_config(max_steps=6, batch_size=2, parallel=parallel, dtype="bfloat16", recompute="full", profile=True)
    for config in (replace(other, stop_step=3), other):
        succeed(2, partial(fit_with, model_fn=model_fn), config)
    assert column(other, "loss") == pytest.approx(column(plain, "loss"), rel=1e-2)
    batch = next(PackedDataset(other).validation())
    losses = [
        Scored(load(each.out_dir, model_fn=model_fn)[0], torch.float32, None)(batch.tokens, batch.targets)
        for each in (other, plain)
    ]
    mean = [each.language.item() / (batch.targets >= 0).sum().item() for each in losses]
    assert mean[0] == pytest.approx(mean[1], rel=1e-2) and mean[0] < column(plain, "loss")[0] - 0.5


def test_a_variant_starts_like_the_original_and_is_never_taken_for_it(make_config):
    config = make_config(vocab_size=300, max_steps=2, stop_step=1)
    variant = gated(config).state_dict()
    assert all(torch.equal(variant[name], weight) for name, weight in Decoder(config).state_dict().items())
    assert variant["layers.0.self_attn.strength"] == 0.7
    fit_with(config, model_fn=side_by_side)  # which has the very same parameters
    for attempt, message in [
        (lambda: load(config.out_dir), "model of your own"),
        (lambda: Trainer(config), "was trained with a model_fn"),
        (lambda: Trainer(config, model_fn=gated), "holds another model: layers.0.self_attn.strength"),
        (lambda: Trainer(config, model_fn=side_by_side, optimizer_fn=adafactor), "another optimizer's state"),
    ]:
        with pytest.raises(InputError, match=message):
            attempt()


def test_a_variant_can_start_from_the_originals_weights(make_config, caplog):
    first = fit(make_config("first"))
    model = Trainer(make_config(init_from=first.out_dir), model_fn=gated).model
    assert torch.equal(model.embed_tokens.weight, load(first.out_dir)[0].embed_tokens.weight)
    assert "nothing for 6 tensor(s)" in caplog.text


def adafactor(model, config):
    return torch.optim.Adafactor(model.parameters(), config.learning_rate)


class Counted(torch.optim.Optimizer):
    """It keeps a list of tensors for each parameter, and a count in each group."""

    def __init__(self, model, config):
        super().__init__(model.parameters(), {"lr": config.learning_rate, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                last = self.state[p].setdefault("last", [torch.zeros_like(p), torch.zeros_like(p)])
                last[:] = last[1], p.grad.clone()
                p.sub_(sum(last), alpha=10 * group["lr"] / group["count"])


@pytest.mark.parametrize("optimizer_fn", [adafactor, Counted])
def test_an_optimizer_with_other_kinds_of_state_resumes_exactly(make_config, optimizer_fn):
    whole, halves = fit_with(make_config("whole"), optimizer_fn=optimizer_fn), make_config("halves")
    for config in (replace(halves, stop_step=5), halves):
        fit_with(config, optimizer_fn=optimizer_fn)
    assert curve(halves) == curve(whole)


def fit_and_log(config):
    def loss_fn(logits, batch):
        trainer.log(first_token=batch.tokens[:, 0].float().mean(), rank=rank())
        return cross_entropy(logits, batch)

    trainer = Trainer(config, loss_fn=loss_fn)
    for stats in trainer.steps():
        trainer.log({"mine/twice": 2 * stats.step}, broken=float("nan"))
    return config


def test_own_metrics_join_their_step_across_ranks_and_a_resume(make_config):
    plain, other = fit_and_log(make_config("plain", max_steps=4)), make_config(max_steps=4, batch_size=1)
    succeed(2, fit_and_log, replace(other, accumulation_steps=2, stop_step=2))
    succeed(2, fit_and_log, replace(other, accumulation_steps=4, pp=2))
    assert column(other, "mine/twice") == [2, 4, 6, 8] and column(other, "broken") == [None] * 4
    assert column(other, "first_token") == pytest.approx(column(plain, "first_token"))
    assert column(other, "rank") == [0.5, 0.5, 1, 1]


def test_bad_metrics(make_config):
    trainer = Trainer(make_config(max_steps=1))
    for _ in trainer.steps():
        for metrics, message in [
            ({"loss": 1}, "cannot be named"),
            ({"x": "1"}, "one number"),
            ({"x": torch.ones(2)}, "one"),
        ]:
            with pytest.raises(InputError, match=message):
                trainer.log(metrics)
    with pytest.raises(InputError, match="no step to log to"):
        trainer.log(x=1)


@pytest.mark.slow
def test_a_variant_and_a_loss_that_logs_can_be_dry_run(make_config):
    def loss_fn(logits, batch):
        trainer.log(largest=logits.max())
        return cross_entropy(logits, batch)

    trainer = Trainer(config := make_config(dtype="bfloat16", parallel="fsdp"), model_fn=gated, loss_fn=loss_fn)
    report = dry_run(config, world_size=4, target="h100", model_fn=gated, loss_fn=loss_fn)
    assert report.parameters == sum(parameter.numel() for parameter in trainer.model.parameters())
