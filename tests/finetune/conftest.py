import shutil

import pytest
import tokenizers
import torch

from minilm import Config
from minilm.data.tokenizer import Tokenizer
from tests.finetune.parts import PLAIN, conversations, pairs, their_model, with_markers, write_records
from tests.foreign import saved_llama
from tests.helpers import DEEPSEEK, TINY, fit_from_random_weights


@pytest.fixture(scope="session")
def marked_tokenizer(tokenizer):
    return Tokenizer(with_markers(tokenizer.definition).to_str())


@pytest.fixture(scope="session")
def bases(tokenizer, tokenizer_file, corpus, tmp_path_factory):
    """`chat`, `unseen` and `instruct` have a template. Do not change them."""
    folder = tmp_path_factory.mktemp("bases")
    shape = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    saved_llama(folder / "chat", with_markers(tokenizer.definition), PLAIN, **shape)
    model, theirs = their_model(folder / "chat")
    with torch.no_grad():
        model.generation_config.eos_token_id = [theirs.eos_token_id, theirs.convert_tokens_to_ids("<|close|>")]
        model.save_pretrained(shutil.copytree(folder / "chat", folder / "instruct"))
        model, _ = their_model(folder / "chat")
        for weight in (model.lm_head.weight, model.model.embed_tokens.weight):  # as if it had never seen its markers
            weight[300:] = weight[300] + 1e-4 * weight[300:]
        model.save_pretrained(shutil.copytree(folder / "chat", folder / "unseen"))
    for name, tied in [("tied", True), ("untied", False)]:
        plain = tokenizers.Tokenizer.from_str(tokenizer.definition)
        saved_llama(folder / name, plain, tie_word_embeddings=tied, attention_bias=False, **shape)
    experts = {"use_moe": True, "n_shared_experts": 1, "qkv_bias": True, "qk_norm": False, "out_dir": folder / "moe"}
    fit_from_random_weights(Config(**TINY | experts | {"max_steps": 1}, data_path=corpus, tokenizer=tokenizer_file))
    deep = DEEPSEEK | {"n_layers": 4, "max_steps": 1, "out_dir": folder / "deepseek"}
    fit_from_random_weights(Config(**TINY | deep, data_path=corpus, tokenizer=tokenizer_file))
    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    for stage, make in [("sft", conversations), ("dpo", pairs)]:
        write_records(folder / f"{stage}.jsonl", make(120))
        write_records(folder / f"{stage}.val.jsonl", make(9, seed=1))
    return folder


@pytest.fixture
def tuning(bases, data, tmp_path):
    """Settings for a short run in the folder `name`."""

    def make(stage="sft", base="chat", name="run", **changes):
        paths = {"data_path": data / f"{stage}.jsonl", "val_path": data / f"{stage}.val.jsonl"}
        paths |= {"init_from": bases / base, "out_dir": tmp_path / name}
        small = {"max_seq_len": 192, "global_batch_size": 4, "max_steps": 4, "learning_rate": 2e-3}
        return Config(**paths | small | {"stage": stage, "device": "cpu", "dtype": "float32"} | changes)

    return make
