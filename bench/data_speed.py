"""How fast data becomes batches, beside `tokenizers` alone and beside `datasets`; and how that scales.

    python bench/data_speed.py --data_path FILE --tokenizer FILE [speed] [wait] [size] [resume]

The data is JSONL with a `text` field, of 10 MB or more. Copies of it, 3 GB in all, go in a temporary folder.
`size` needs Linux.
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import torch

from minilm import Config, Trainer, cli
from minilm.data.held_out import open_data
from minilm.data.packing import Packer
from minilm.data.stream import BatchStream, Position, SourcePosition
from minilm.data.tokenizer import Tokenizer

SEQ_LEN, BATCH_SIZE, ROUNDS = 256, 16, 5
RACE = "--n_heads 4 --n_kv_heads 2 --ffn_dim 448 --max_steps 500 --log_interval 0 --profile_interval 500"
FIRST_STEP = """
import sys, time
from minilm import Config, Trainer
began = time.perf_counter()
next(steps := Trainer(Config.from_args(sys.argv[1:])).steps())
print(time.perf_counter() - began, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@dataclass
class Bench:
    data: Path
    tokenizer_path: str
    folder: Path

    def __post_init__(self) -> None:
        self.tokenizer = Tokenizer.load(self.tokenizer_path)
        self.texts = [json.loads(line)["text"] for line in self.data.read_bytes().splitlines()]

    def stream(self, path: Path) -> BatchStream:
        sources = open_data(Config(data_path=[str(path)]), tokenizer=self.tokenizer).training
        return BatchStream(
            sources=sources, packer=Packer(self.tokenizer, SEQ_LEN), global_batch_size=BATCH_SIZE, epochs=1
        )

    def copy(self, suffix: str, megabytes: float = 0) -> Path:
        """The data, repeated up to about that size as JSONL."""
        content = self.data.read_bytes()
        copies = max(1, round(megabytes * 1e6 / len(content)))
        if (path := self.folder / f"{copies}{suffix}").exists():
            return path
        if suffix == ".bin":
            source = self.copy(".jsonl", megabytes)
            cli.main(["prepare", "--data_path", str(source), "--tokenizer", self.tokenizer_path, "--out", str(path)])
        elif suffix == ".parquet":
            pq.write_table(pa.table({"text": self.texts * copies}), path, row_group_size=10_000)
        else:
            content = gzip.compress(content) if suffix.endswith(".gz") else content
            with path.open("wb") as file:
                file.writelines([content] * copies)
        return path

    def speed(self) -> None:
        bare = tokenizers.Tokenizer.from_str(self.tokenizer.definition)

        def encode_only() -> int:
            groups = (self.texts[at : at + 1000] for at in range(0, len(self.texts), 1000))
            return sum(len(each) for group in groups for each in bare.encode_batch(group, add_special_tokens=False))

        def to_rows(records: dict[str, list[str]]) -> dict[str, list[list[int]]]:
            encoded = bare.encode_batch_fast(records["text"], add_special_tokens=False)
            ids = [token for each in encoded for token in (*each.ids, self.tokenizer.eos_id)]
            return {"ids": [ids[at : at + SEQ_LEN + 1] for at in range(0, len(ids) - SEQ_LEN, SEQ_LEN)]}

        def with_datasets() -> int:
            rows = datasets.load_dataset("json", data_files=str(self.data), split="train", streaming=True)
            rows = rows.shuffle(seed=0).map(to_rows, batched=True, remove_columns=["text"])
            return sum(torch.tensor(batch["ids"])[:, 1:].numel() for batch in rows.iter(BATCH_SIZE))

        def ours(path: Path) -> int:
            return sum(batch.targets.numel() for batch, _ in self.stream(path).batches(Position()))

        contenders: dict[str, Callable[[], int]] = {"encode_batch": encode_only, "datasets": with_datasets}
        contenders |= {kind: partial(ours, self.copy(kind)) for kind in (".jsonl", ".jsonl.gz", ".parquet", ".bin")}
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, run in contenders.items():
                began = time.perf_counter()
                rates[name].append(run() / (time.perf_counter() - began))
        print(f"\nto batches, on {os.cpu_count()} cores: tokens/s, and over encode_batch (least to most)")
        for name, values in rates.items():
            ratios = [value / base for value, base in zip(values, rates["encode_batch"], strict=True)]
            print(f"{name:14}{statistics.median(values):14,.0f}{spread(ratios):>28}")
        print(f".bin over .jsonl: {spread([a / b for a, b in zip(rates['.bin'], rates['.jsonl'], strict=True)])}")

    def wait(self) -> None:
        flags = [*RACE.split(), "--data_path", str(self.data), "--tokenizer", self.tokenizer_path, "--profile"]
        steps = list(Trainer(Config.from_args([*flags, "--out_dir", str(self.folder / "race")])).steps())
        share = sum(each.data_time_ms or 0 for each in steps) / sum(each.step_time_ms for each in steps)
        print(f"\nwaiting for data: {share:.2%} of {len(steps)} steps; {steps[0].data_time_ms:,.0f} ms in the first")

    def size(self) -> None:
        results: dict[Path, list[tuple[float, float]]] = {self.copy(".jsonl", size): [] for size in (200, 2000)}
        for _ in range(ROUNDS):
            for path, runs in results.items():
                flags = ["--data_path", str(path), "--tokenizer", self.tokenizer_path, "--overwrite"]
                command = [sys.executable, "-c", FIRST_STEP, *flags, "--out_dir", str(self.folder / "run")]
                *_, seconds, kib = subprocess.run(command, capture_output=True, check=True).stdout.split()
                runs.append((float(seconds), int(kib) / 1024))
        print("\nseconds from the imports to the end of the first step, and peak memory in MiB")
        for path, runs in results.items():
            print(
                f"{path.stat().st_size / 1e6:8.0f} MB", *(f"{spread(values):>32}" for values in zip(*runs, strict=True))
            )

    def resume(self) -> None:
        print("\nseconds to the first batch, resuming at 5% and at 95% of 200 MB")
        for kind in (".jsonl", ".parquet", ".bin", ".jsonl.gz"):
            path = self.copy(kind, 200)
            positions = self.positions(path)
            seconds: list[list[float]] = [[], []]
            for _ in range(ROUNDS):
                for position, times in zip(positions, seconds, strict=True):
                    began = time.perf_counter()
                    batches = self.stream(path).batches(position)
                    next(batches)
                    times.append(time.perf_counter() - began)
                    batches.close()
            print(f"{kind:14}", *(f"{spread(times):>24}" for times in seconds))

    def positions(self, path: Path) -> list[Position]:
        """Found without tokenising all that lies before them."""
        corpus = self.stream(path).sources[0].corpus
        if hasattr(corpus, "windows_per_epoch"):
            cursors = [None] * corpus.windows_per_epoch
        else:
            cursors = [window.cursor for window in corpus.windows(None, 0, 1)]
        return [
            Position((SourcePosition(at, cursor=cursors[at]),)) for at in (len(cursors) // 20, len(cursors) * 19 // 20)
        ]


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    names = ["speed", "wait", "size", "resume"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data_path", type=Path, required=True)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("only", nargs="*", help=f"of {', '.join(names)}")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:  # here, since /tmp may be in memory
        bench = Bench(options.data_path, options.tokenizer, Path(folder))
        for name in options.only or names:
            getattr(bench, name)()


if __name__ == "__main__":
    main()
