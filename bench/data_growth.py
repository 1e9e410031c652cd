"""The time to the end of step 1 and the peak memory, for awkward shapes of data at one and ten times their size."""

import argparse
import gzip
import json
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from minilm.data.formats.megatron import TokenWriter

MODEL = "--dim 32 --n_layers 1 --max_seq_len 64 --batch_size 2 --max_steps 1 --eval_tokens 1000"
BOOK = 1_000_000  # characters


def _books(text: str, count: int) -> list[str]:
    return [text[start % (len(text) - BOOK) :][:BOOK] for start in range(0, count * 99_991, 99_991)]


def text_file(folder: Path, text: str, times: int) -> Path:
    (folder / "books.txt").write_text("".join(_books(text, 30 * times)), encoding="utf-8")
    return folder / "books.txt"


def parquet_of_books(folder: Path, text: str, times: int) -> Path:
    pq.write_table(pa.table({"text": _books(text, 30 * times)}), folder / "books.parquet")
    return folder / "books.parquet"


def archive(folder: Path, text: str, times: int) -> Path:
    with gzip.open(folder / "pages.jsonl.gz", "wt", compresslevel=1, encoding="utf-8") as file:
        for index, start in enumerate(islice(cycle(range(0, len(text) - 1000, 1000)), 200_000 * times)):
            file.write(json.dumps({"text": f"{index} {text[start : start + 1000]}"}) + "\n")
    return folder / "pages.jsonl.gz"


def small_files(folder: Path, text: str, times: int) -> Path:
    for index, start in enumerate(islice(cycle(range(0, len(text) - 1000, 1000)), 20_000 * times)):
        (folder / f"{index}.txt").write_text(text[start : start + 1000], encoding="utf-8")
    return folder


def short_sequences(folder: Path, _text: str, times: int) -> Path:
    count, length = 2_000_000 * times, 4
    ids = np.random.default_rng(0).integers(1, 256, (count, length), np.uint16)
    ids[:, -1] = 0
    with (folder / "ids.bin").open("wb") as ids_file, (folder / "ids.idx").open("wb") as index_file:
        writer = TokenWriter(ids_file, 256)
        writer.add(ids.flatten(), [length] * count, [True] * count)
        writer.write_index(index_file)
    return folder / "ids"


SHAPES: list[Callable[[Path, str, int], Path]] = [text_file, parquet_of_books, archive, small_files, short_sequences]


def first_step(data: Path, tokenizer: Path, out: Path) -> str:
    flags = [*MODEL.split(), "--data_path", str(data), "--tokenizer", str(tokenizer), "--out_dir", str(out)]
    # Through a shell that forks, since a process begins with its parent's peak.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", _RUN, "pretrain", *flags]
    began = time.perf_counter()
    peak = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1]
    return f"{time.perf_counter() - began:5.1f} s {int(peak) // 1024:6,} MiB"


_RUN = """import minilm.cli, resource, sys
status = minilm.cli.main()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
sys.exit(status)"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder with en.train.jsonl and its tokenizer")
    parser.add_argument("--only", default="", help="a word in the names of the shapes to try")
    options = parser.parse_args()
    with (options.corpus / "en.train.jsonl").open(encoding="utf-8") as lines:
        text = "\n".join(json.loads(line)["text"] for line in lines)
    for shape in (each for each in SHAPES if options.only in each.__name__):
        for times in (1, 10):
            with TemporaryDirectory() as folder, TemporaryDirectory() as out:
                result = first_step(
                    shape(Path(folder), text, times), options.corpus / "en-6400.tokenizer.json", Path(out)
                )
            print(f"{shape.__name__:18} x {times:<3}{result}", flush=True)


if __name__ == "__main__":
    main()
