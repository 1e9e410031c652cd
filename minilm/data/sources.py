"""Opening what `--data_path` and `--val_path` name, one source or a weighted mix, and checking a sample of each."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minilm.config.model import DEFAULT_VOCAB_SIZE
from minilm.config.settings import Config
from minilm.data import order
from minilm.data.choices import Choices
from minilm.data.copies import find_copies
from minilm.data.files import NOT_DATA, FileWatch, Found, find_files, fingerprint, require_most_text, standard_library
from minilm.data.formats import PROSE, as_parts, inner_name, open_file
from minilm.data.formats.records import NoTextField
from minilm.data.items import Part, Piece, RangeReader, Reading, Tally
from minilm.data.markers import ANYWHERE, Markers, find_places
from minilm.data.order import BlockCorpus, StreamedCorpus
from minilm.data.source import Source
from minilm.data.tokenizer import EOS_TOKENS, Tokenizer
from minilm.errors import InputError, log
from minilm.files import absolute_path, user_path

if TYPE_CHECKING:
    from minilm.data.formats.hub import Rows

_MOST_NAMED = 32  # paths of validation data that get a loss each


def open_sources(
    config: Config,
    flag: str,
    tokenizer: Tokenizer | None = None,
    stored: Sequence[Choices] = (),
    without: Collection[Path] = (),
) -> list[Source]:
    """Refuses a file in the wrong format now, not when training gets to it."""
    groups, sources = weighted(getattr(config, flag), flag), []
    total = sum(weight for weight, _ in groups)
    for place, (weight, paths) in enumerate(groups):
        opener = _Opener(config, flag, tokenizer)
        source = _as_stored(partial(opener.open, paths, without), stored, place)
        sources.append(replace(source, weight=weight / total))
    counts = Counter(file.resolve() for source in sources for file in source.files) if sources[1:] else {}
    for file, times in counts.items():
        if times > 1:
            raise InputError(f"--{flag}: {file} is in two sources, so one would train on what the other holds out")
    return sources


def open_given(config: Config, rows: Any, tokenizer: Tokenizer | None = None, stored: Sequence[Choices] = ()) -> Source:
    from minilm.data.formats.hub import open_rows

    _, how, _ = _reading(config, [])
    source = _of_rows("the given data", open_rows(rows, how), how)
    return _as_stored(partial(_Opener(config, "data_path", tokenizer).with_markers, lambda _: source), stored, 0)


def _as_stored(open_with: Callable[[Choices], Source], stored: Sequence[Choices], place: int) -> Source:
    """A source keeps the choices that are stored for its fingerprint. Those at its `place` are tried first."""
    if stored:
        likely = stored[min(place, len(stored) - 1)]
        with suppress(InputError):  # which may be for their sake
            if likely.is_of((source := open_with(likely)).fingerprint):
                return replace(source, is_known=True)
    source = open_with(Choices())
    own = next((each for each in stored if each.is_of(source.fingerprint)), None)
    return replace(open_with(own), is_known=True) if own else source


@dataclass
class _Opener:
    config: Config
    flag: str
    tokenizer: Tokenizer | None

    def open(self, paths: list[str], without: Collection[Path], choices: Choices) -> Source:
        config, flag = self.config, self.flag
        name = (paths[0] if paths else "Python's standard library") + (
            f" and {len(paths) - 1} more" if paths[1:] else ""
        )
        paths, how, description = _reading(config, paths)
        how = replace(how, text_suffixes=choices.text_suffixes)
        if any(map(_is_hub, paths)):
            if len(paths) > 1:
                raise InputError(f"--{flag}: to mix an hf: data set with others, put a weight before each: 0.7 A 0.3 B")
            return self._open_hub(name, paths[0], flag, how, choices)

        found = (
            find_files(paths, flag, choices.text_suffixes or PROSE, choices.sifts)
            if paths
            else Found(standard_library())
        )
        if paths and choices.sifts:
            if config.stage == "pretrain" and not choices.fingerprint:
                require_most_text(found, paths, flag)
            # Equal records in two folders may name different pictures.
            copies = find_copies(found.files, how, within_folders=bool(config._sight))
            found.passed_over |= dict.fromkeys(copies, "as a copy")
        files = [file for file in found.files if file not in found.passed_over]
        files = [file for file in files if not without or file.resolve() not in without]
        if not files:
            raise InputError(
                f"--val_path covers all of --data_path {name}; leave it out to have a part held out instead"
            )

        def open_files(name: str, files: list[Path], flag: str, choices: Choices) -> Source:
            size = sum(file.stat().st_size for file in files)
            cut = replace(how, piece_size=order.piece_size(size, self._seq_len(choices)))
            opener = partial(_of_files, name, files, found, flag, paths, description)
            return self.with_markers(lambda ends: opener(replace(cut, end_tokens=ends)), choices)

        source = open_files(name, files, flag, choices)
        if not found.validation:
            return source
        validation = sorted(set(found.validation) - set(find_copies(found.validation, how)))
        return replace(source, open_validation=partial(open_files, name, validation, "val_path"))

    def _open_hub(self, name: str, path: str, flag: str, how: Reading, choices: Choices) -> Source:
        from minilm.data.formats.hub import open_hub

        rows = open_hub(path, flag, how)
        source = _of_rows(name, rows, how)
        if rows.validation and choices.sifts:
            source = replace(source, open_validation=partial(self._open_hub, name, rows.validation, "val_path", how))
        return self.with_markers(lambda _: source, choices)

    def with_markers(self, open_with: Callable[[dict[str, str]], Source], choices: Choices) -> Source:
        """`open_with` takes the markers at which a text file is best cut."""
        config, tokenizer, places = self.config, self.tokenizer, choices.markers
        end_token = tokenizer.eos_token if tokenizer else config.eos_token or "<|endoftext|>"
        if config.stage != "pretrain" or config.parse_special_tokens is False:
            source, markers, places = open_with({}), Markers(), places or {}
        elif config.parse_special_tokens:
            source = open_with({token: f"{re.escape(token)}()" for token in EOS_TOKENS})
            markers, places = Markers({end_token: ANYWHERE}), {}
        elif places is None:
            source = open_with({})
            places = {} if source.tokenised else find_places(source.usual_sample, tokenizer, end_token, source.name)
            markers = Markers(places, end_token)
            source = open_with(markers.document_ends()) if markers.tokens else source
        else:
            markers = Markers(places, end_token)
            source = open_with(markers.document_ends())
        choices = replace(choices, fingerprint=source.fingerprint, seq_len=self._seq_len(choices), markers=places)
        return replace(source, choices=choices, markers=markers, eos_id=tokenizer.eos_id if tokenizer else None)

    def _seq_len(self, choices: Choices) -> int:
        """The order of training data depends on where it is cut, so a branch with another context leaves that."""
        return (self.flag == "data_path" and choices.seq_len) or self.config.max_seq_len


def _of_files(
    name: str, files: list[Path], found: Found, flag: str, paths: list[str], description: str, how: Reading
) -> Source:
    watch, opened = FileWatch(files), _open_files(files, found, how)
    readers = [each for each in opened.values() if not isinstance(each, list)]
    tokens = [file for file, each in opened.items() if _is_tokenised(each)]
    if tokens and len(tokens) < len(opened):
        text = next(file for file in opened if file not in tokens)
        raise InputError(
            f"--{flag} has both token files ({tokens[0]}) and text ({text}), which may be the same documents; "
            "name one kind, or mix them with a weight before each: 0.7 A 0.3 B"
        )
    files, seeks = list(opened), len(readers) == len(opened)
    shares_by_file = flag == "val_path" and len(opened) > 1 and not how.as_release_1
    parts = {file: as_parts(each, order.WINDOW_BYTES) for file, each in opened.items() if shares_by_file or not seeks}
    return Source(
        name,
        BlockCorpus(readers, how.piece_size) if seeks else StreamedCorpus(list(chain(*parts.values()))),
        fingerprint(files) + description,
        files=files,
        passed_over=found.passed_over,
        part_sizes=[file.stat().st_size / len(own) for file, own in parts.items() for _ in own],
        tokenised=bool(tokens),
        watch=watch,
        notices=how.notices,
        by_file=list(parts.values()) if shares_by_file else [],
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
    return (
        paths,
        Reading(config.text_field, config.encoding, config.quoting, as_release_1=config._reads_as_release_1),
        "",
    )


def _is_tokenised(reader: RangeReader | list[Part]) -> bool:
    return any(part.tokenised for part in reader) if isinstance(reader, list) else reader.tokenised


def _open_files(files: list[Path], found: Found, how: Reading) -> dict[Path, RangeReader | list[Part]]:
    opened, refusal = {}, None
    for file in files:
        try:
            opened[file] = open_file(file, how)
            if not file.stat().st_size:
                del opened[file]
                found.passed_over[file] = NOT_DATA
        except NoTextField as error:
            # In a folder, a lone object without text describes the data.
            if not (file in found.unnamed and inner_name(file).suffix == ".json" and error.is_metadata):
                raise
            found.passed_over[file] = NOT_DATA
            refusal = refusal or error
    if refusal and not opened:
        raise refusal
    return opened


def _of_rows(name: str, rows: "Rows", how: Reading) -> Source:
    return Source(
        name,
        StreamedCorpus(rows.parts, sized=rows.total is not None),
        rows.fingerprint,
        part_sizes=[file.stat().st_size for file in rows.files],
        tokenised=_is_tokenised(rows.parts),
        watch=FileWatch(rows.files),
        notices=how.notices,
    )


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


def check_samples(sources: Sequence[Source], flag: str, max_bad_records: float) -> None:
    """Refuse data whose sample is bad."""
    for source in sources:
        tally = Tally.of(source.usual_sample, examples=2)
        tally.require_documents(f"--{flag} {source.name}")
        tally.check(max_bad_records, fraction_read=min(1, order.SAMPLE_BYTES / (source.corpus.size or 1)))


def named_tokenizer(config: Config) -> Tokenizer | None:
    parses = bool(config.parse_special_tokens)
    return Tokenizer.load(config.tokenizer, config.eos_token, config.bos_token, parses) if config.tokenizer else None


def new_tokenizer(config: Config, sources: Sequence[Source]) -> Tokenizer:
    """One that is trained on a sample of the sources."""
    from minilm.data.new_tokenizer import TRAINING_BYTES, train_tokenizer

    for source in sources:
        if source.tokenised:
            raise InputError(f"{source.name} holds token ids, not text; give --tokenizer the one that made them")
    samples = [source.split(source.sample(round(TRAINING_BYTES * source.weight))) for source in sources]
    texts = [item.text for sample in samples for item in sample if isinstance(item, Piece)]
    entries, parses = config.vocab_size or DEFAULT_VOCAB_SIZE, bool(config.parse_special_tokens)
    size = sum(len(text.encode()) for text in texts)
    if size > 1 << 20:  # less takes but a moment
        log.warning("training a tokenizer of %s entries on %.0f MB of text", f"{entries:,}", size / 1e6)
    new = train_tokenizer(texts, entries, config.eos_token, parse_special_tokens=parses)
    return Tokenizer(new.definition, new.eos_token, config.bos_token, parses)
