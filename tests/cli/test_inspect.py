import json
import subprocess
import sys

import pytest

from minilm import load
from minilm.cli import main
from tests.foreign import byte_fallback_tokenizer, saved_llama
from tests.helpers import documents, write_jsonl
from tests.saving import save


def inspect(capsys, *args):
    status = main(["inspect", "--data_path", *map(str, args)])
    return status, *capsys.readouterr()


def test_the_counts_are_those_of_the_documents(tmp_path, tokenizer, tokenizer_file, capsys):
    texts = documents(101)
    path = save(tmp_path / "a.parquet", [*texts, None, "", None])
    result = json.loads(inspect(capsys, path, "--tokenizer", tokenizer_file, "--json")[1])
    lengths = sorted(len(tokenizer.encode(text)) + 1 for text in texts)
    assert (result["documents"], result["bytes"], result["tokens"]) == (101, len("".join(texts).encode()), sum(lengths))
    assert result["skipped"] == {"null text": 2, "empty text": 1}
    assert [result["lengths"][name] for name in ("min", "median", "max")] == lengths[::50]
    assert json.loads(inspect(capsys, path, "--json")[1])["tokens"] is None


def test_the_report_shows_places_lengths_and_samples_as_text(tmp_path, capsys):
    write_jsonl(tmp_path / "a.jsonl", ["\x1b[2J\x9b猫", None, "four"])
    (tmp_path / "notes.pdf").touch()
    status, out, _ = inspect(capsys, tmp_path)
    assert status == 0
    for part in ("notes.pdf", "a.jsonl, line 2: null text", "min 4", "max 9", r'"\u001b[2J\u009b猫"'):
        assert part in out


def test_dump_gives_each_document_whole_on_a_line_and_can_be_read_again(tmp_path, capsys):
    texts = ["a\u2028b\x85", "\n".join(documents(500))]
    write_jsonl(tmp_path / "a.jsonl", [texts[0], None])
    (tmp_path / "b.txt").write_text(texts[1], encoding="utf-8")
    status, out, _ = inspect(capsys, tmp_path, "--dump")
    assert (status, list(map(json.loads, out.splitlines()))) == (0, texts)
    (tmp_path / "again.jsonl").write_text(out, encoding="utf-8")
    assert inspect(capsys, tmp_path / "again.jsonl", "--dump")[1] == out


@pytest.mark.parametrize(("good", "bad", "status"), [(10, 9, 0), (990, 10, 0), (989, 10, 2), (0, 1, 2)])
def test_too_many_bad_records_are_reported_and_then_refused(tmp_path, capsys, good, bad, status):
    result, out, err = inspect(capsys, write_jsonl(tmp_path / "a.jsonl", documents(good) + [None] * bad), "--json")
    assert (result, json.loads(out)["skipped"]) == (status, {"null text": bad})
    assert (f"line {good + 1}: null text" in err) == bool(status)


def test_inspect_does_not_wait_for_torch(corpus):
    code = "import sys, minilm.cli; sys.exit(minilm.cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "inspect", "--data_path", corpus], check=True, capture_output=True)


def test_text_is_counted_as_a_run_from_the_model_would_read_it(tmp_path, corpus, capsys):
    saved_llama(tmp_path / "llama", byte_fallback_tokenizer())
    tokenizer = load(tmp_path / "llama")[1]
    found = json.loads(inspect(capsys, corpus, "--init_from", tmp_path / "llama", "--json")[1])
    assert tokenizer.bos_token and found["tokens"] == sum(len(tokenizer.encode(text)) + 2 for text in documents(400))


def test_a_repeated_data_path_adds_to_the_first_as_in_training(tmp_path, capsys):
    first, second = (write_jsonl(tmp_path / f"{seed}.jsonl", documents(5, seed)) for seed in (1, 2))
    assert json.loads(inspect(capsys, first, "--data_path", second, "--json")[1])["documents"] == 10
