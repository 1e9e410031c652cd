"""The model, the data and Muon in somebody else's loop."""

import copy
import json
from dataclasses import replace
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import minilm
from minilm import Attention, Block, Decoder, InputError, Muon, PackedDataset, Trainer
from tests.helpers import DEEPSEEK, column, documents, fit


def test_every_public_name_is_there():
    assert all(getattr(minilm, name).__name__ == name for name in minilm.__all__)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_three_together_start_as_the_trainer_does_and_learn(make_config, autocast):
    config, losses = make_config(vocab_size=300, max_steps=30, use_moe=True), []
    model, data = Decoder(config), PackedDataset(config)
    matrices = [p for name, p in model.named_parameters() if "_proj" in name]
    others = [p for name, p in model.named_parameters() if "_proj" not in name]
    optimizers = [Muon(matrices, lr=0.01), torch.optim.AdamW(others, lr=0.01)]
    for batch in DataLoader(data, batch_size=None):
        with torch.autocast("cpu", enabled=autocast):
            loss = F.cross_entropy(model(batch.tokens).flatten(0, 1), batch.targets.flatten())
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(column(fit(replace(config, max_steps=1)), "loss")[0], rel=1e-3)
    assert len(losses) == 30 and losses[-1] < losses[0] - 2


def test_a_decoder_has_the_trainers_initial_weights(make_config):
    config = make_config(vocab_size=300, seed=3, use_moe=True, n_shared_experts=1, qkv_bias=True, tie_embeddings=False)
    torch.testing.assert_close(Decoder(config).state_dict(), Trainer(config).model.state_dict(), rtol=0, atol=0)


def test_the_dataset_divides_among_ranks_and_resumes(make_config):
    config, texts = make_config(max_steps=None, global_batch_size=8), documents(200)
    everything = [batch.tokens for batch in PackedDataset(config, data=texts)]
    first, second = (PackedDataset(config, data=texts, rank=rank, world_size=2) for rank in range(2))
    taken = [batch.tokens for batch in islice(first, 3)]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert torch.equal(torch.stack(taken), torch.stack(everything)[:3, :4])
    assert torch.equal(torch.stack([batch.tokens for batch in second]), torch.stack(everything)[3:, 4:])
    assert len(list(second)) == len(everything)
    held_out = first.tokenizer.decode(next(first.validation()).tokens[0, 1:9].tolist())
    assert held_out.startswith("doc ") and held_out not in first.tokenizer.decode(
        torch.cat(everything).flatten().tolist()
    )


@pytest.mark.parametrize("part", [Decoder, PackedDataset])
def test_init_from_is_not_silently_ignored(part):
    with pytest.raises(InputError, match="only a Trainer follows init_from"):
        part(minilm.Config(init_from="somewhere"))


def test_muon_is_an_ordinary_optimizer():
    layer = torch.nn.Linear(8, 4)
    with pytest.raises(InputError, match=r"shape \[4\] to AdamW"):
        Muon(layer.parameters())

    def closure():
        (loss := layer(torch.ones(8)).square().sum()).backward()
        return loss

    muon = Muon([{"params": [layer.weight], "lr": 0.01}])
    assert muon.step(closure) > closure()
    twin = copy.deepcopy(muon)
    twin.load_state_dict(copy.deepcopy(muon.state_dict()))
    (weight,) = twin.param_groups[0]["params"]
    weight.grad = layer.weight.grad.clone()
    for each in (muon, twin):
        each.step()
    assert torch.equal(weight, layer.weight)


@pytest.mark.parametrize("part", [Attention, Block])
@pytest.mark.parametrize("kind", [{}, {"use_moe": True, "n_shared_experts": 1, "qkv_bias": True}, DEEPSEEK], ids=str)
def test_a_module_that_is_built_alone_has_its_start(make_config, part, kind):
    shape = Decoder(make_config(vocab_size=300, **kind | {"first_k_dense_replace": 0})).config
    torch.use_deterministic_algorithms(True)  # which fills memory that was never written with NaN
    try:
        weights = part(shape).state_dict()
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(each.isfinite().all() and (each.ndim == 1 or 0.01 < each.std() < 1) for each in weights.values())
