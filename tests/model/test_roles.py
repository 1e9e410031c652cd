"""Our layers declare their start and their optimizer group. A researcher's are judged by their names."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from minilm import Attention, Config, Decoder, Trainer
from minilm.config.spec import NEW_RUNS
from minilm.model.custom import optimizer_groups
from minilm.model.first_weights import initial_value
from minilm.model.layers import Linear, Role, declared_roles
from tests.helpers import TINY, column, fit

EVERYTHING = {
    "use_moe": True,
    "n_shared_experts": 1,
    "shared_expert_gate": True,
    "qkv_bias": True,
    "tie_embeddings": False,
}


def test_every_tensor_of_ours_has_a_role():
    model = Decoder(Config(**TINY | EVERYTHING))
    assert declared_roles(model).keys() == model.state_dict().keys()


class Adapted(Linear):
    """By their names both factors would start at zero and go to Muon, and the buffer would not be filled."""

    def __init__(self, inputs, outputs, role, bias=False):
        super().__init__(inputs, outputs, role, bias)
        self.down, self.up = nn.Parameter(torch.empty(2, inputs)), nn.Parameter(torch.empty(outputs, 2))
        self.register_buffer("scale", torch.full([2], torch.nan))
        self.roles |= {
            "down": Role("projection", "routers"),
            "up": Role("zeros", "routers"),
            "scale": Role("ones", "vectors"),
        }


def test_a_declaration_goes_before_a_name(make_config, monkeypatch):
    monkeypatch.setattr("minilm.model.attention.Linear", Adapted)
    config = make_config(vocab_size=300)
    for model in (Trainer(config).model, Decoder(config)):
        layer = model.layers["0"].self_attn.o_proj
        assert layer.down.all() and not layer.up.any() and optimizer_groups(model)[layer.down] == "routers"
    assert Trainer(config).model.layers["0"].self_attn.o_proj.scale.tolist() == [1, 1]


class Undeclared(Attention):
    def __init__(self, config):
        super().__init__(config)
        self.q_proj, self.o_proj = (nn.Linear(config.dim, config.dim, bias=False) for _ in range(2))
        self.gate, self.mix = nn.Linear(config.dim, 1), nn.Linear(config.dim, config.dim)
        for own_start in (self.mix.weight, self.q_norm.weight):
            nn.init.constant_(own_start, 0.5)


def test_layers_that_declare_nothing_keep_release_1s_rules():
    plain, model = Decoder(Config(**TINY)), Decoder(Config(**TINY), attention=Undeclared)
    layer, groups = model.layers["1"].self_attn, optimizer_groups(model)
    assert layer.q_proj.weight.equal(plain.layers["1"].self_attn.q_proj.weight) and not layer.o_proj.weight.any()
    assert (layer.mix.weight == 0.5).all() and (layer.q_norm.weight == 0.5).all()
    assert [groups[each] for each in (layer.mix.weight, layer.gate.weight, layer.mix.bias)] == [
        "projections",
        "routers",
        "vectors",
    ]


class Doubling(Decoder):
    """As it would have been written for release 1."""

    def forward(self, tokens, targets=None, positions=None, cache=None):
        losses = super().forward(tokens, targets, positions, cache)
        return losses | {"cross_entropy": 2 * losses["cross_entropy"]}


def test_a_decoder_with_its_own_forward_gets_tensors_and_gives_losses(make_config):
    plain, config = fit(make_config("plain", use_moe=True, max_steps=1)), make_config(use_moe=True, max_steps=1)
    Trainer(config, model_fn=Doubling).fit()
    assert column(config, "loss") == pytest.approx([2 * column(plain, "loss")[0]])
    assert column(config, "expert_load_max") == column(plain, "expert_load_max")


@pytest.mark.parametrize("init", ["embedding", "projection", "signs", "zeros"])
@pytest.mark.parametrize("shape", [(50,), (37, 20), (5, 30, 4)])
def test_a_rank_draws_its_rows_of_the_same_whole(init, shape):
    recipe, shape = replace(NEW_RUNS, drawn_together=100), torch.Size(shape)
    whole = initial_value("name", shape, init, 0, recipe)
    assert whole.shape == shape and (init in ("signs", "zeros") or whole.unique().numel() > 0.99 * shape.numel())
    for start, stop in [(0, 1), (3, 5), (4, 33), (shape[0], shape[0]), (0, 0)]:
        assert initial_value("name", shape, init, 0, recipe, slice(start, stop)).equal(whole[start:stop])
