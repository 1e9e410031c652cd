"""Opening what `--data_path` and `--val_path` name: one source, or several with weights."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from minilm.config import Config
from minilm.config.sources import is_hub, split_bounds, weighted
from minilm.data import order
from minilm.data.blocks import BlockCorpus
from minilm.data.files import FileWatch, Found, find_files, fingerprint, standard_library
from minilm.data.formats import hub, inner_name, open_file
from minilm.data.formats.fields import NoTextField
from minilm.data.formats.megatron import TokenReader
from minilm.data.items import Item, Part, RangeReader, in_chunks
from minilm.data.streamed import StreamedCorpus
from minilm.errors import InputError
from minilm.storage import reading


@dataclass(frozen=True)
class Source:
    name: str
    corpus: BlockCorpus | StreamedCorpus
    fingerprint: str  # the same wherever the data lies
    weight: float = 1  # its share of the tokens; those of a mix add up to 1
    files: list[Path] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)
    tokenised: bool = False
    watch: FileWatch = field(default_factory=FileWatch)

    @property
    def omissions(self) -> str:
        """For a log; empty if there are none."""
        count = len(self.passed_over)
        return f"passed over {count:,} file(s) as empty or not data, such as {self.passed_over[0]}" if count else ""

    def sample(self, size: int) -> list[Item]:
        """About `size` bytes, the same whatever the run's seed."""
        return next(in_chunks(self.corpus.shuffled(), size), [])


def open_sources(config: Config, flag: str, without: Collection[Path] = ()) -> list[Source]:
    """Refuses a file in the wrong format now, not when training gets to it."""
    groups = weighted(getattr(config, flag), flag)
    total = sum(weight for weight, _ in groups)
    sources = [replace(_open(paths, config, flag, without), weight=weight / total) for weight, paths in groups]
    counts = Counter(file.resolve() for source in sources for file in source.files) if sources[1:] else {}
    if twice := next((file for file, count in counts.items() if count > 1), None):
        raise InputError(f"--{flag}: {twice} is in two sources, so one would train on what the other holds out")
    return sources


def open_data(config: Config, data: Any = None) -> tuple[list[Source], list[Source]]:
    """The training and the validation data, which share no byte. `data` stands in for `data_path`."""
    validation = open_sources(config, "val_path") if config.val_path else []
    if data is None:
        training = open_sources(config, "data_path", {file.resolve() for source in validation for file in source.files})
    else:
        training = [_of_rows("the given data", hub.open_rows(data, config.text_field))]
    if {source.fingerprint for source in training if not source.files} & {source.fingerprint for source in validation}:
        raise InputError("--val_path is the same data set as --data_path; name another split, or leave it out")

    if config.split:
        training_end, validation_end = split_bounds(config.split)
        if not validation and validation_end > training_end:
            validation = [_cut(source, config, training_end, validation_end) for source in training]
        training = [_cut(source, config, 0, training_end) for source in training]
    if not validation:
        parts = [(source, *source.corpus.hold_out()) for source in training]
        training = [replace(source, corpus=kept) for source, kept, _ in parts]
        validation = [replace(source, corpus=held_out) for source, _, held_out in parts]
    return training, validation


def identity(sources: Sequence[Source], config: Config) -> str:
    """All about the training data that may not change on resume."""
    names = [f"{source.weight:.6g} of " * (len(sources) > 1) + source.fingerprint for source in sources]
    how = [f"{name} {value}" for name, value in (("encoding", config.encoding), ("split", config.split)) if value]
    return ", ".join([" and ".join(names), *how, "all" if config.val_path else "less a part held out"])


def _open(paths: list[str], config: Config, flag: str, without: Collection[Path]) -> Source:
    name = (paths[0] if paths else "Python's standard library") + (f" and {len(paths) - 1} more" if paths[1:] else "")
    if any(map(is_hub, paths)):
        if len(paths) > 1:
            raise InputError(f"--{flag}: to mix an hf: data set with others, put a weight before each: 0.7 A 0.3 B")
        return _of_rows(name, hub.open_hub(name, flag, config.text_field))

    found = find_files(paths, flag) if paths else Found(standard_library())
    if not (files := [file for file in found.files if file.resolve() not in without]):
        raise InputError(f"--val_path covers all of --data_path {name}; leave it out to have a part held out instead")
    piece_size = order.piece_size(sum(file.stat().st_size for file in files), config.max_seq_len)
    watch = FileWatch(files)
    opened = _open_files(files, found, config, piece_size)
    readers = [each for each in opened.values() if not isinstance(each, list)]
    tokens = [reader.path for reader in readers if isinstance(reader, TokenReader)]
    if tokens and (text := next((file for file, each in opened.items() if not isinstance(each, TokenReader)), None)):
        raise InputError(
            f"--{flag} has both token files ({tokens[0]}) and text ({text}), which may be the same documents; "
            "name one kind, or mix them with a weight before each: 0.7 A 0.3 B"
        )
    corpus = (
        BlockCorpus(readers, piece_size)
        if len(readers) == len(opened)
        else StreamedCorpus([part for each in opened.values() for part in _as_parts(each)])
    )
    files = list(opened)
    return Source(
        name,
        corpus,
        fingerprint(files),
        files=files,
        passed_over=found.passed_over,
        tokenised=bool(tokens),
        watch=watch,
    )


def _open_files(
    files: list[Path], found: Found, config: Config, piece_size: int
) -> dict[Path, RangeReader | list[Part]]:
    opened, refusal = {}, None
    for file in files:
        try:
            opened[file] = open_file(file, config.text_field, config.encoding, piece_size)
            if not file.stat().st_size:
                del opened[file]
                found.passed_over.append(file)
        except NoTextField as error:
            # In a folder, a lone object without text describes the data.
            if not (file in found.unnamed and inner_name(file).suffix == ".json" and error.is_metadata):
                raise
            found.passed_over.append(file)
            refusal = refusal or error
    if refusal and not opened:
        raise refusal
    return opened


def _as_parts(reader: RangeReader | list[Part]) -> list[Part]:
    if isinstance(reader, list):
        return reader

    def part(start: int, stop: int) -> Part:
        def read() -> Iterator[Item]:
            with reading(reader.path):
                yield from reader.read(start, stop)

        return Part(read, stop - start)

    return [part(at, min(at + order.WINDOW_BYTES, reader.size)) for at in range(0, reader.size, order.WINDOW_BYTES)]


def _of_rows(name: str, rows: hub.Rows) -> Source:
    return Source(name, StreamedCorpus(rows.parts, sized=rows.total is not None), rows.fingerprint)


def _cut(source: Source, config: Config, low: float, high: float) -> Source:
    if not source.tokenised or not isinstance(source.corpus, BlockCorpus):
        raise InputError(f"--split cuts token files, and {source.name} is text; use --val_path or `minilm prepare`")
    readers = [reader for reader in source.corpus.readers if isinstance(reader, TokenReader)]
    parts = [reader.part(low, high) for reader in readers]
    if not (size := sum(part.size for part in parts)):
        sequences, purpose = sum(reader.sequences for reader in readers), "validation" if low else "training"
        raise InputError(
            f"--split {config.split} leaves none of the {sequences:,} sequences of {source.name} for {purpose}"
        )
    return replace(source, corpus=BlockCorpus(parts, order.piece_size(size, config.max_seq_len)))
