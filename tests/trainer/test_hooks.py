"""A researcher's own model, optimizer and loss."""

import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from minilm import Attention, Block, Decoder, InputError, PackedDataset, Trainer, dry_run, evaluate, generate, load
from minilm.model.custom import adapt, cross_entropy
from minilm.model.layers import Kernels, use_kernels
from tests.helpers import assert_same_run, at_steps, column, curve, fit, optimizers_of, rank, succeed
from tests.simulate.test_accuracy import transformers_model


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
    with pytest.raises(InputError, match="custom model"):
        load(whole.out_dir)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_an_own_model_on_two_ranks_gives_the_same_curve(make_config, parallel):
    plain, other = fit_own(make_config("plain")), make_config(batch_size=2, parallel=parallel, recompute="full")
    succeed(2, fit_own, replace(other, stop_step=5))
    succeed(2, fit_own, other)
    assert column(other, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4)


def test_an_own_loss_trains_and_evaluation_stays_plain(make_config):
    plain, doubled = fit(make_config("plain", grad_clip=0)), make_config(grad_clip=0)
    Trainer(doubled, loss_fn=lambda logits, batch: 2 * cross_entropy(logits, batch)).fit()
    # Neither optimizer notices a gradient's scale.
    assert column(doubled, "loss") == pytest.approx([2 * loss for loss in column(plain, "loss")], rel=1e-4)
    assert curve(doubled)[-1]["val_loss"] == pytest.approx(curve(plain)[-1]["val_loss"], rel=1e-4)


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
        (
            {"model_fn": lambda _: nn.Embedding(300, 300), "loss_fn": lambda logits, _: logits.sum(0)},
            {},
            "no dimensions",
        ),
        ({"optimizer_fn": lambda *_: None}, {}, "must give an optimizer"),
    ],
)
def test_bad_hooks(make_config, hooks, changes, message):
    with pytest.raises(InputError, match=message):
        Trainer(make_config(**changes), **hooks).fit()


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
    losses = [adapt(load(each.out_dir, model_fn=model_fn)[0], torch.float32, None)(batch) for each in (other, plain)]
    mean = [each["cross_entropy"].item() / (batch.targets >= 0).sum().item() for each in losses]
    assert mean[0] == pytest.approx(mean[1], rel=1e-2) and mean[0] < column(plain, "loss")[0] - 0.5


def test_a_variant_starts_like_the_original_and_is_never_taken_for_it(make_config):
    config = make_config(vocab_size=300, max_steps=2, stop_step=1)
    variant = gated(config).state_dict()
    assert all(torch.equal(variant[name], weight) for name, weight in Decoder(config).state_dict().items())
    assert variant["layers.0.self_attn.strength"] == 0.7
    fit_with(config, model_fn=side_by_side)  # which has the very same parameters
    for attempt, message in [
        (lambda: load(config.out_dir), "custom model"),
        (lambda: Trainer(config), "was trained with its own model_fn"),
        (lambda: Trainer(config, model_fn=gated), "holds another model: layers.0.self_attn.strength"),
        (lambda: Trainer(config, model_fn=side_by_side, optimizer_fn=adafactor), "without its own optimizer_fn"),
        (lambda: Trainer(make_config("next", init_from=config.out_dir)), "trained a custom model"),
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
    """It keeps a list of tensors for each parameter, and counts in each group and for itself."""

    def __init__(self, model, config):
        super().__init__(model.parameters(), {"lr": config.learning_rate, "count": 0, "also": torch.zeros(())})

    @torch.no_grad()
    def step(self):
        self.state["all"] = self.state.get("all", 0) + 1
        for group in self.param_groups:
            group["count"] += 1
            group["also"] += 1
            for p in group["params"]:
                last = self.state[p].setdefault("last", [torch.zeros_like(p), torch.zeros_like(p)])
                last[:] = last[1], p.grad.clone()
                p.sub_(sum(last), alpha=30 * group["lr"] / (group["count"] + group["also"].item() + self.state["all"]))


@pytest.mark.parametrize("optimizer_fn", [adafactor, Counted])
def test_an_optimizer_with_other_kinds_of_state_resumes_exactly(make_config, optimizer_fn):
    whole, halves = fit_with(make_config("whole"), optimizer_fn=optimizer_fn), make_config("halves")
    fit_with(replace(halves, stop_step=5), optimizer_fn=optimizer_fn)
    with pytest.raises(InputError, match="another optimizer's state"):
        Trainer(halves, optimizer_fn=lambda model, _: torch.optim.AdamW(model.parameters()))
    fit_with(halves, optimizer_fn=optimizer_fn)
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


@pytest.mark.parametrize("use", ["model", "layer", "copy", "evaluate", "generate"])
def test_what_a_layer_logs_between_steps_is_left_out(make_config, corpus, use):
    class Logging(Attention):
        def forward(self, x, rotary, mask, cache):
            trainer.log(length=x.shape[1])
            return super().forward(x, rotary, mask, cache)

    trainer = Trainer(config := make_config(max_steps=2), model_fn=lambda config: Decoder(config, attention=Logging))
    trainer.model.norm.register_forward_hook(lambda _, inputs, output: trainer.log(rows=len(output)))
    run = {
        "model": lambda: trainer.model(torch.zeros(1, 5, dtype=torch.long)),
        "layer": lambda: trainer.model.norm(torch.ones(1, 5, 32)),
        "copy": lambda: copy.deepcopy(trainer.model)(torch.zeros(1, 5, dtype=torch.long)),
        "evaluate": lambda: evaluate(trainer.model, trainer.tokenizer, ["the cat"], max_seq_len=8),
        "generate": lambda: generate(trainer.model, trainer.tokenizer, "the", max_new_tokens=2),
    }[use]
    for stats in trainer.steps():
        run()
        trainer.log(mine=stats.step)
    run()
    assert [column(config, name) for name in ("length", "rows", "mine")] == [[32, 32], [4, 4], [1, 2]]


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


def one_block_replaced(config):
    model = Decoder(config)
    model.layers["0"] = SideBySide(model.config)
    return model


def test_one_replaced_block_keeps_muon_but_only_from_model_fn(make_config):
    trainer = Trainer(make_config(recompute="full"), model_fn=one_block_replaced)
    assert [len(group["params"]) for group in optimizers_of(trainer)[0].param_groups] == [2 * 5, 2 * 2]
    trainer.model.layers["1"] = SideBySide(trainer.model.config)
    with pytest.raises(InputError, match="replace layers within model_fn"):
        trainer.fit()


def test_sampling_between_steps_leaves_training_as_it_was(make_config):
    def loss_fn(logits, batch):
        return 100 * cross_entropy(logits, batch)

    trainer = Trainer(make_config(max_steps=3), loss_fn=loss_fn)
    assert all(trainer.model.eval() and stats.loss > 100 for stats in trainer.steps())


class Untidy(nn.Module):
    """With nested lists, statistics in buffers, a layer that it never uses, and a tuple for a result."""

    def __init__(self, config):
        super().__init__()
        self.places, self.embed = nn.Embedding(32, 24), nn.Embedding(config.vocab_size, 24)
        self.layers = nn.ModuleList(nn.ModuleList([nn.Linear(24, 24), nn.Linear(24, 24)]) for _ in range(2))
        self.norm, self.spare, self.head = nn.BatchNorm1d(24), nn.Linear(2, 2), nn.Linear(24, config.vocab_size)

    def forward(self, tokens):
        x = self.embed(tokens) + self.places.weight[: tokens.shape[1]]
        for first, second in self.layers:
            x = x + second(first(x).tanh())
        return self.head(self.norm(x.mT).mT), None


def fit_untidy(config):
    trainer = at_steps(Trainer(config, model_fn=Untidy), [2], "embed", lambda output: output * math.nan)
    for _ in trainer.steps():
        with torch.no_grad():
            logits, _ = trainer.model.eval()(torch.zeros(1, 4, dtype=torch.long))
        assert logits.isfinite().all()
    return config


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_an_untidy_model_trains_and_a_skipped_step_leaves_its_buffers_clean(make_config, tmp_path, parallel):
    torch.save({"weight": torch.ones(300, 24)}, tmp_path / "e.pth")
    config = make_config(max_steps=4, parallel=parallel, pretrained_embedding_path=tmp_path / "e.pth")
    succeed(2, fit_untidy, config)
    assert column(config, "skipped") == [False, True, False, False] and curve(config)[-1]["val_loss"] < 7


def fit_with_idle_hooks(config):
    trainer, calls = Trainer(config), []
    trainer.model.register_forward_pre_hook(lambda *_: None)
    trainer.model.register_forward_hook(lambda *_: calls.append(1))
    trainer.fit()
    assert len(calls) > config.max_steps
    return config


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_hook_that_does_nothing_changes_nothing(make_config, parallel):
    plain, hooked = (make_config(name, max_steps=2, parallel=parallel, use_moe=True) for name in "ab")
    succeed(2, fit, plain)
    succeed(2, fit_with_idle_hooks, hooked)
    assert_same_run(hooked, plain)


def test_weights_in_half_precision_train_as_in_full(make_config):
    def rounded(dtype):
        return lambda config: transformers_model(config).bfloat16().to(dtype)

    full, half = (fit_with(make_config(str(each)), model_fn=rounded(each)) for each in (torch.float32, torch.bfloat16))
    assert column(half, "loss") == pytest.approx(column(full, "loss"), rel=1e-5)
    assert load(half.out_dir, model_fn=rounded(torch.bfloat16))[0].lm_head.weight.dtype == torch.float32


def test_a_users_batch_holds_tensors_only(make_config):
    def loss_fn(logits, batch):
        batches.append(batch)
        return cross_entropy(logits, batch)

    batches = [next(iter(PackedDataset(make_config())))]
    Trainer(make_config(max_steps=1), loss_fn=loss_fn).fit()
    assert {tuple(vars(batch)) for batch in batches} == {("tokens", "targets", "positions")}


class OwnMask(Attention):
    def attend(self, q, k, v, mask):
        causal = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        return nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=causal, enable_gqa=True)


@pytest.mark.parametrize(
    ("model_fn", "changes"),
    [(None, {"document_mask": True}), (partial(Decoder, attention=OwnMask), {"recompute": "full"})],
    ids=["ours", "own"],
)
def test_attention_with_a_mask_never_goes_to_cudnn(make_config, monkeypatch, model_fn, changes):
    def watched(*tensors, attn_mask=None, attend=nn.functional.scaled_dot_product_attention, **options):
        if attn_mask is not None:
            was_allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*tensors, attn_mask=attn_mask, **options)

    was_allowed = []
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", watched)
    trainer = Trainer(make_config(max_steps=1, **changes), model_fn=model_fn)
    use_kernels(trainer.model, Kernels())  # as on a GPU without FlashAttention
    trainer.fit()
    generate(trainer.model, trainer.tokenizer, ["the", "a small red cat"], max_new_tokens=2)
    assert was_allowed and not any(was_allowed) and torch.backends.cuda.cudnn_sdp_enabled()


def test_recomputation_keeps_a_forward_that_was_set_on_one_block(make_config, reference_run):
    def model_fn(config):
        model = Decoder(config)
        plain = model.layers["0"].forward
        model.layers["0"].forward = lambda x, *others: plain(2 * x, *others)
        return model

    for mode in ("none", "full"):
        Trainer(make_config(mode, recompute=mode), model_fn=model_fn).fit()
    assert curve(make_config("full")) == curve(make_config("none")) != curve(reference_run)
