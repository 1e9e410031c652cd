"""Exports in stock llama.cpp. Those that need it skip unless its `llama-server` is on the PATH."""

import json
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import pytest
import tokenizers
import torch
import transformers

from minilm import InputError, load
from minilm.cli import main
from minilm.data.new_tokenizer import train_tokenizer
from minilm.pretrained.gguf_file import export_gguf
from tests.foreign import SMOLLM2, byte_fallback_tokenizer, saved_llama
from tests.helpers import ROOT, documents, free_port
from tests.pretrained.test_huggingface import trained

TEXTS = [
    "It was the best of times;  DON'T  say 1859, or 3.14159!\n\n  doc 0-7: the naïve cat",
    "話說天下大勢，分久必合，合久必分。猫 👩‍🔬",
    (ROOT / "minilm/batch.py").read_text(encoding="utf-8") + "\tif x:\r\n\t\treturn  12\n",
]
MOE, LLAMA = {"use_moe": True}, {"qk_norm": False}


@contextmanager
def llama_cpp(file):
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp is not on the PATH")
    port, log = free_port(), file.with_suffix(".log")
    flags = f"--host 127.0.0.1 --port {port} -t 1 -np 1 -c 256 -fa off -ctk f32 -ctv f32 --no-warmup".split()
    with log.open("w") as output:
        server = subprocess.Popen(["llama-server", "-m", file, *flags], stdout=output, stderr=output)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **content):
        return json.load(direct.open(f"http://127.0.0.1:{port}/{path}", json.dumps(content).encode(), timeout=60))

    try:
        for _ in range(1200):
            assert server.poll() is None, log.read_text(errors="replace")[-1500:]
            with suppress(OSError):
                ask("tokenize", content="a")
                break
            time.sleep(0.05)
        yield ask
    finally:
        server.kill()
        server.wait()


def assert_the_same(ask, model, tokenizer, count=12):
    start = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    for text in TEXTS:
        assert ask("tokenize", content=text, add_special=True)["tokens"] == start + tokenizer.encode(text)
    ids = start + tokenizer.encode("The red cat sees")
    letter = [[tokenizer.entries()["a"], 1000]]  # to answer with, since the server refuses to send half a character
    for _ in range(count):
        with torch.no_grad():
            ours = model(torch.tensor([ids]))[0, -1].log_softmax(dim=0).topk(3)
        answer = ask("completion", prompt=ids, n_predict=1, temperature=0, n_probs=3, logit_bias=letter)
        theirs = answer["completion_probabilities"][0]["top_logprobs"]  # before the bias
        assert theirs[0]["id"] == ours.indices[0]
        assert [each["logprob"] for each in theirs] == pytest.approx(ours.values.tolist(), abs=2e-3)
        ids.append(theirs[0]["id"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"vocab_size": 320, "head_dim": 12, "rope_theta": 500.0}),
        ("qwen3", {"qkv_bias": True, "tie_embeddings": False, "rope_scaling": "yarn", "rope_factor": 4}),
        ("llama", LLAMA | {"rope_scaling": "llama3", "rope_factor": 2}),
        ("qwen2", LLAMA | {"qkv_bias": True}),
        ("qwen3moe", MOE),
        ("llama", MOE | LLAMA | {"qkv_bias": True}),
        ("glm4moe", MOE | {"experts_per_token": 1}),
        ("glm4moe", MOE | LLAMA | {"norm_topk_prob": False}),
        ("glm4moe", MOE | LLAMA | {"n_shared_experts": 2}),
        ("qwen2moe", MOE | LLAMA | {"n_shared_experts": 2, "shared_expert_gate": True, "norm_topk_prob": False}),
    ],
    ids=str,
)
def test_llama_cpp_gives_our_ids_and_tokens(make_config, tmp_path, family, changes):
    run = trained(make_config(**{"tokenizer": None, "vocab_size": 300} | changes))
    assert export_gguf(str(run), tmp_path / "a.gguf") == family
    with llama_cpp(tmp_path / "a.gguf") as ask:
        assert_the_same(ask, *load(run))


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"ffn_dim": 80}, MOE | {"ffn_dim": 64, "experts_per_token": 4}], ids=str)
def test_eight_bits_give_nearly_our_probabilities_in_a_third_of_the_size(make_config, tmp_path, changes):
    run = trained(make_config(tokenizer=None, vocab_size=300, dim=64, **changes))
    for dtype in ("float32", "q8_0"):
        assert main(["export", str(run), str(tmp_path / f"{dtype}.gguf"), "--dtype", dtype]) == 0
    assert main(["export", str(run), str(tmp_path / "q8_0.gguf"), "--dtype", "Q8_0", "--overwrite"]) == 0
    assert (tmp_path / "q8_0.gguf").stat().st_size < 0.36 * (tmp_path / "float32.gguf").stat().st_size
    kinds = {each.name: each.tensor_type.name for each in gguf.GGUFReader(tmp_path / "q8_0.gguf").tensors}
    assert (kinds["token_embd.weight"], kinds["output_norm.weight"]) == ("Q8_0", "F32")
    assert kinds.get("blk.0.ffn_down.weight", "F16") == "F16"  # its rows of 80 are no whole blocks
    model, tokenizer = load(run)
    with llama_cpp(tmp_path / "q8_0.gguf") as ask:
        for text in documents(5):
            ids, letter = tokenizer.encode(text)[:30], [[tokenizer.entries()["a"], 1000]]
            answer = ask("completion", prompt=ids, n_predict=1, temperature=0, n_probs=5, logit_bias=letter)
            theirs = {each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}
            ours = model(torch.tensor([ids]))[0, -1].log_softmax(dim=0)[list(theirs)]
            assert list(theirs.values()) == pytest.approx(ours.tolist(), abs=0.15)


def test_eight_bits_are_only_for_llama_cpp(minilm, reference_run, tmp_path):
    status, _, errors = minilm("export", reference_run.out_dir, tmp_path / "hf", "--dtype", "q8_0")
    assert status == 2 and "hf.gguf" in errors and not (tmp_path / "hf").exists()


@pytest.mark.slow
def test_a_files_name_means_nothing_to_llama_cpp(reference_run, tmp_path):
    export_gguf(reference_run.out_dir, file := tmp_path / "distilled-from-phi3.gguf")
    with llama_cpp(file) as ask:
        assert_the_same(ask, *load(reference_run.out_dir), count=1)


def split_as(kind):
    if kind == "sentencepiece":
        return byte_fallback_tokenizer()
    made = transformers.Qwen2Tokenizer().train_new_from_iterator([*documents(400), *TEXTS], 600).backend_tokenizer
    definition = made.to_str()
    if kind == "llama3":
        content = json.loads(definition.replace(r"|\\p{N}|", r"|\\p{N}{1,3}|"))
        content["normalizer"], content["model"]["ignore_merges"] = None, True
        definition = json.dumps(content)
    return tokenizers.Tokenizer.from_str(definition)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sentencepiece", "qwen2", "llama3"])
def test_other_peoples_ways_to_split_text(tmp_path, kind):
    saved_llama(tmp_path / "llama", split_as(kind))
    export_gguf(str(tmp_path / "llama"), tmp_path / "a.gguf")
    with llama_cpp(tmp_path / "a.gguf") as ask:
        assert_the_same(ask, *load(tmp_path / "llama"))


@pytest.mark.slow
def test_smollm2_chats_in_llama_cpp(tmp_path):
    try:
        model, tokenizer = load(SMOLLM2)
    except InputError:
        pytest.skip(f"{SMOLLM2} cannot be downloaded")
    assert main(["export", SMOLLM2, str(tmp_path / "a.gguf")]) == 0
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with llama_cpp(tmp_path / "a.gguf") as ask:
        assert_the_same(ask, model, tokenizer, count=5)
        (answer,) = ask("v1/chat/completions", messages=chat, temperature=0, max_tokens=100)["choices"]
    assert "Paris" in answer["message"]["content"] and answer["finish_reason"] == "stop"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_file_holds_the_weights_and_the_template(tmp_path, dtype):
    theirs = saved_llama(tmp_path / "llama", byte_fallback_tokenizer(), chat_template="{{ messages }}")
    assert main(["export", str(tmp_path / "llama"), str(tmp_path / "a.GGUF"), "--dtype", dtype]) == 0
    reader = gguf.GGUFReader(tmp_path / "a.GGUF")
    stored = {each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors}
    assert torch.equal(stored["output.weight"], theirs.lm_head.weight.to(getattr(torch, dtype)).float())
    assert torch.equal(stored["output_norm.weight"], theirs.model.norm.weight)
    assert reader.fields["tokenizer.chat_template"].contents() == "{{ messages }}"
    assert {path.name for path in tmp_path.iterdir()} == {"llama", "a.GGUF"}
    with pytest.raises(InputError, match="--overwrite"):
        export_gguf(str(tmp_path / "llama"), tmp_path / "a.GGUF")


@pytest.mark.parametrize(
    ("part", "other"),
    [
        ("pre_tokenizer", tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)),
        ("pre_tokenizer", tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)),
        ("pre_tokenizer", tokenizers.pre_tokenizers.Whitespace()),
        ("normalizer", tokenizers.normalizers.Lowercase()),
    ],
)
def test_a_way_to_split_text_that_llama_cpp_lacks_is_refused(tmp_path, part, other):
    tokenizer = tokenizers.Tokenizer.from_str(train_tokenizer(documents(50), 300).definition)
    setattr(tokenizer, part, other)
    saved_llama(tmp_path / "llama", tokenizer)
    with pytest.raises(InputError, match="no way to split text"):
        export_gguf(str(tmp_path / "llama"), tmp_path / "a.gguf")
    assert list(tmp_path.iterdir()) == [tmp_path / "llama"]
