"""Opening what `--data_path` and `--val_path` name, one source or a weighted mix, and checking a sample of each."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minilm.config.model import DEFAULT_VOCAB_SIZE
from minilm.config.settings import Config, split_bounds
from minilm.data import order
from minilm.data.files import FileWatch, Found, find_files, fingerprint, standard_library
from minilm.data.formats import inner_name, open_file
from minilm.data.formats.records import NoTextField
from minilm.data.items import Item, Part, Piece, RangeReader, Reading, Tally, in_chunks
from minilm.data.order import BlockCorpus, StreamedCorpus
from minilm.data.tokenizer import EOS_TOKENS, Tokenizer
from minilm.errors import InputError, log
from minilm.files import absolute_path, reading, user_path

if TYPE_CHECKING:
    from minilm.data.formats.hub import Rows

_MOST_NAMED = 32  # paths of validation data that get a loss each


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
    pictures: FileWatch = field(default_factory=FileWatch)  # of the files that its records name
    notices: dict[str, str] = field(default_factory=dict)  # what its readers have to tell the user
    by_file: list[list[Part]] = field(default_factory=list)  # of validation data, in which each is to have a share
    paths_by_file: list[str] = field(default_factory=list)  # for each of those, the path that the user gave

    @property
    def omissions(self) -> str:
        """For a log; empty if there are none."""
        count = len(self.passed_over)
        return f"passed over {count:,} file(s) as empty or not data, such as {self.passed_over[0]}" if count else ""

    def sample(self, size: int) -> list[Item]:
        """About `size` bytes, the same whatever the run's seed."""
        return next(in_chunks(self.corpus.shuffled(), size), [])

    @cached_property
    def usual_sample(self) -> list[Item]:
        return self.sample(order.SAMPLE_BYTES)


def open_sources(config: Config, flag: str, without: Collection[Path] = ()) -> list[Source]:
    """Refuses a file in the wrong format now, not when training gets to it."""
    groups = weighted(getattr(config, flag), flag)
    total = sum(weight for weight, _ in groups)
    sources = [replace(_open(paths, config, flag, without), weight=weight / total) for weight, paths in groups]
    counts = Counter(file.resolve() for source in sources for file in source.files) if sources[1:] else {}
    for file, times in counts.items():
        if times > 1:
            raise InputError(f"--{flag}: {file} is in two sources, so one would train on what the other holds out")
    return sources


def open_given(config: Config, rows: Any) -> Source:
    from minilm.data.formats.hub import open_rows

    _, how, _ = _reading(config, [])
    return _of_rows("the given data", open_rows(rows, how), how)


def open_data(config: Config, data: Any = None) -> tuple[list[Source], list[Source]]:
    """The training and the validation data, which share no byte. `data` stands in for `data_path`."""
    validation = open_sources(config, "val_path") if config.val_path else []
    if data is None:
        training = open_sources(config, "data_path", {file.resolve() for source in validation for file in source.files})
    else:
        training = [open_given(config, data)]
    if {source.fingerprint for source in training if not source.files} & {source.fingerprint for source in validation}:
        raise InputError("--val_path is the same data set as --data_path; name another split, or leave it out")

    if config.split:
        training_end, validation_end = split_bounds(config.split)
        if not validation and validation_end > training_end:
            validation = [_split(source, config, training_end, validation_end) for source in training]
        training = [_split(source, config, 0, training_end) for source in training]
    if not validation:
        parts = [(source, *source.corpus.hold_out()) for source in training]
        training = [replace(source, corpus=kept) for source, kept, _ in parts]
        validation = [replace(source, corpus=held_out) for source, _, held_out in parts]
    return training, validation


def identity(sources: Sequence[Source], config: Config) -> str:
    """All about the training data that may not change on resume."""
    names = [f"{each.weight:.6g} of {each.fingerprint}" if len(sources) > 1 else each.fingerprint for each in sources]
    how = [f"{name} {value}" for name, value in (("encoding", config.encoding), ("split", config.split)) if value]
    how += ["quoting none"] if config.quoting == "none" else []
    return ", ".join([" and ".join(names), *how, "all" if config.val_path else "less a part held out"])


def _open(paths: list[str], config: Config, flag: str, without: Collection[Path]) -> Source:
    name = (paths[0] if paths else "Python's standard library") + (f" and {len(paths) - 1} more" if paths[1:] else "")
    paths, how, description = _reading(config, paths)
    if any(map(_is_hub, paths)):
        if len(paths) > 1:
            raise InputError(f"--{flag}: to mix an hf: data set with others, put a weight before each: 0.7 A 0.3 B")
        from minilm.data.formats.hub import open_hub

        return _of_rows(name, open_hub(paths[0], flag, how), how)

    found = find_files(paths, flag) if paths else Found(standard_library())
    files = [file for file in found.files if not without or file.resolve() not in without]
    if not files:
        raise InputError(f"--val_path covers all of --data_path {name}; leave it out to have a part held out instead")
    piece_size = order.piece_size(sum(file.stat().st_size for file in files), config.max_seq_len)
    watch, how = FileWatch(files), replace(how, piece_size=piece_size)
    opened = _open_files(files, found, how)
    readers = [each for each in opened.values() if not isinstance(each, list)]
    tokens = [file for file, each in opened.items() if _is_tokenised(each)]
    if tokens and len(tokens) < len(opened):
        text = next(file for file in opened if file not in tokens)
        raise InputError(
            f"--{flag} has both token files ({tokens[0]}) and text ({text}), which may be the same documents; "
            "name one kind, or mix them with a weight before each: 0.7 A 0.3 B"
        )
    corpus = (
        BlockCorpus(readers, piece_size)
        if len(readers) == len(opened)
        else StreamedCorpus([part for each in opened.values() for part in _as_parts(each)])
    )
    files, shares_by_file = list(opened), flag == "val_path" and len(opened) > 1 and not how.as_release_1
    return Source(
        name,
        corpus,
        fingerprint(files) + description,
        files=files,
        passed_over=found.passed_over,
        tokenised=bool(tokens),
        watch=watch,
        notices=how.notices,
        by_file=[_as_parts(each) for each in opened.values()] if shares_by_file else [],
        paths_by_file=[_given_for(file, paths) or name for file in files] if shares_by_file else [],
    )


def _given_for(file: Path, paths: list[str]) -> str | None:
    """None for a glob's, and where the shell has spelt out the many shards of one data set."""
    few = paths if len(paths) <= _MOST_NAMED else []
    return next((path for path in few if file.absolute().is_relative_to(user_path(path).absolute())), None)


def _reading(config: Config, paths: list[str]) -> tuple[list[str], Reading, str]:
    """The paths themselves, how they are read, and what that adds to their fingerprint."""
    if config.stage != "pretrain":
        from minilm.data.chat.dataset_info import described

        sees = bool(config._sight) and config.stage == "sft"
        paths, choose, description = described(paths, config.stage, config.text_field, sees)
        return paths, Reading(None, config.encoding, config.quoting, choose=choose), description
    # The usual end tokens stand for the tokenizer's, since that may be yet to be trained on this data.
    how = Reading(
        config.text_field,
        config.encoding,
        config.quoting,
        end_tokens=EOS_TOKENS if config.parse_special_tokens else (),
        as_release_1=config._reads_as_release_1,
    )
    return paths, how, ""


def _is_tokenised(reader: RangeReader | list[Part]) -> bool:
    return any(part.tokenised for part in reader) if isinstance(reader, list) else reader.tokenised


def _open_files(files: list[Path], found: Found, how: Reading) -> dict[Path, RangeReader | list[Part]]:
    opened, refusal = {}, None
    for file in files:
        try:
            opened[file] = open_file(file, how)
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


def _of_rows(name: str, rows: "Rows", how: Reading) -> Source:
    corpus = StreamedCorpus(rows.parts, sized=rows.total is not None)
    tokenised = _is_tokenised(rows.parts)
    return Source(name, corpus, rows.fingerprint, tokenised=tokenised, watch=FileWatch(rows.files), notices=how.notices)


def _split(source: Source, config: Config, low: float, high: float) -> Source:
    readers: Sequence[Any] = source.corpus.readers if isinstance(source.corpus, BlockCorpus) else []
    if not readers or not all(hasattr(reader, "part") for reader in readers):
        kind = "has records" if source.tokenised else "is text"
        raise InputError(f"--split cuts token files, and {source.name} {kind}; use --val_path or `minilm prepare`")
    parts = [reader.part(low, high) for reader in readers]
    size = sum(part.size for part in parts)
    if not size:
        sequences, purpose = sum(reader.sequences for reader in readers), "validation" if low else "training"
        raise InputError(
            f"--split {config.split} leaves none of the {sequences:,} sequences of {source.name} for {purpose}"
        )
    return replace(source, corpus=BlockCorpus(parts, order.piece_size(size, config.max_seq_len)))


def _is_hub(path: str) -> bool:
    return path.startswith("hf:")


def weighted(entries: Sequence[str], flag: str) -> list[tuple[float, list[str]]]:
    """`0.7 a 0.3 b c`, as in Megatron: a weight holds for the paths up to the next. Without any, all are one."""
    if not entries or _weight(entries[0]) is None:
        for entry in entries:
            if _weight(entry) is not None:
                raise _misplaced(entry, flag)
        return [(1.0, list(entries))]
    groups: list[tuple[float, list[str]]] = []
    for entry in entries:
        weight = _weight(entry)
        if weight is None or (groups and not groups[-1][1]):
            groups[-1][1].append(entry)
        elif 0 < weight < math.inf:
            groups.append((weight, []))
        else:
            raise InputError(f"--{flag}: the weight {entry} must be above 0; leave its source out instead")
    if not groups[-1][1]:
        raise _misplaced(entries[-1], flag)
    return groups


def _misplaced(entry: str, flag: str) -> InputError:
    return InputError(f"--{flag}: {entry} is no file; a weight goes before each source, as in 0.7 A 0.3 B")


def _weight(entry: str) -> float | None:
    try:
        weight = float(entry)
    except ValueError:
        return None
    return None if Path(entry).exists() else weight  # a folder may be named 2024


def absolute_sources(entries: Sequence[str], flag: str) -> list[str]:
    """The same sources, from any working directory."""
    groups, result = weighted(entries, flag), []
    for weight, paths in groups:
        if len(groups) > 1:
            result.append(repr(weight))
        result += map(_absolute_source, paths)
    return result


def _absolute_source(path: str) -> str:
    if not _is_hub(path):
        return absolute_path(path)
    name, colon, rest = path.removeprefix("hf:").partition(":")
    return f"hf:{absolute_path(name)}{colon}{rest}" if Path(name).is_dir() else path


def check_samples(
    sources: Sequence[Source], flag: str, max_bad_records: float, held_out: Sequence[Source] = ()
) -> None:
    """Refuse data whose sample is bad, or of which nothing is left beside `held_out`."""
    for source in sources:
        tally = Tally.of(source.usual_sample, examples=2)
        if not tally.usable and any(
            part.name == source.name and Tally.of(part.sample(1 << 20)).usable for part in held_out
        ):
            raise InputError(
                f"--{flag} {source.name} is too small to hold a document out; add data, or give --val_path"
            )
        tally.require_documents(f"--{flag} {source.name}")
        tally.check(max_bad_records, fraction_read=min(1, order.SAMPLE_BYTES / (source.corpus.size or 1)))


def _texts(sources: Sequence[Source], size: int) -> list[str]:
    """About `size` bytes to train a tokenizer on."""
    for source in sources:
        if source.tokenised:
            raise InputError(f"{source.name} holds token ids, not text; give --tokenizer the one that made them")
    samples = [source.sample(round(size * source.weight)) for source in sources]
    return [item.text for sample in samples for item in sample if isinstance(item, Piece)]


def tokenizer_for(config: Config, sources: Sequence[Source]) -> Tokenizer:
    """The one that is named, or else a new one."""
    parse = config.parse_special_tokens
    if config.tokenizer:
        return Tokenizer.load(config.tokenizer, config.eos_token, config.bos_token, parse)
    from minilm.data.new_tokenizer import TRAINING_BYTES, train_tokenizer

    texts, entries = _texts(sources, TRAINING_BYTES), config.vocab_size or DEFAULT_VOCAB_SIZE
    size = sum(len(text.encode()) for text in texts)
    if size > 1 << 20:  # less takes but a moment
        log.warning("training a tokenizer of %s entries on %.0f MB of text", f"{entries:,}", size / 1e6)
    new = train_tokenizer(texts, entries, config.eos_token, parse_special_tokens=parse)
    return Tokenizer(new.definition, new.eos_token, config.bos_token, parse)
