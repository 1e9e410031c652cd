"""A stage that brings a loss of its own trains with it, or is refused."""

import pytest
import torch.nn.functional as F
from torch import nn

from minilm import InputError, Trainer
from minilm.leaves import STAGES
from minilm.model.loss import ChunkedCrossEntropy
from minilm.trainer.task import Task
from tests.helpers import column, fit, spawn

WITH_OWN_LOSS = STAGES["pretrain"]._replace(task=f"{__name__}:OwnLoss")


class Doubled(ChunkedCrossEntropy):
    def forward(self, *args):
        return 2 * super().forward(*args)


class OwnLoss(Task):
    def install_loss(self, model, spec, runtime):
        model.loss = Doubled()


def embed_and_predict(config):
    return nn.Sequential(nn.Embedding(config.vocab_size, 8), nn.Linear(8, config.vocab_size))


def build_with_own_loss(config):
    STAGES["pretrain"] = WITH_OWN_LOSS  # in a rank's own process
    Trainer(config)


def test_nothing_silently_replaces_a_stages_loss(make_config, monkeypatch):
    plain = fit(make_config("plain", max_steps=1))
    monkeypatch.setitem(STAGES, "pretrain", WITH_OWN_LOSS)
    assert column(fit(make_config("own", max_steps=1)), "loss") == pytest.approx([2 * column(plain, "loss")[0]])

    with pytest.raises(InputError, match="omit --teacher"):
        Trainer(make_config(teacher=plain.out_dir))
    with pytest.raises(InputError, match="omit loss_fn"):
        Trainer(make_config(), loss_fn=F.cross_entropy)
    with pytest.raises(InputError, match="derive your model from Decoder"):
        Trainer(make_config(), model_fn=embed_and_predict)
    for error in spawn(2, build_with_own_loss, make_config(tp=2)):
        assert isinstance(error, InputError) and "omit --tp" in str(error)
