"""Opening what `--data_path` and `--val_path` name, one source or a weighted mix, and checking a sample of each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from minilm.config.model import DEFAULT_VOCAB_SIZE
from minilm.config.settings import Config, reads_examples
from minilm.data import order
from minilm.data.choices import Choices
from minilm.data.copies import find_copies
from minilm.data.digests import is_a_part
from minilm.data.files import NOT_DATA, FileWatch, Found, find_files, fingerprint, require_most_text, standard_library
from minilm.data.formats import PROSE, as_parts, inner_name, open_file
from minilm.data.formats.hub import Rows, open_hub, open_rows
from minilm.data.formats.records import NoTextField
from minilm.data.items import Part, Piece, RangeReader, Reading, Skipped, Tally
from minilm.data.new_tokenizer import TRAINING_BYTES, train_tokenizer
from minilm.data.order import BlockCorpus, StreamedCorpus
from minilm.data.paths import is_hub, weighted
from minilm.data.source import Source
from minilm.data.special_tokens import ANYWHERE, SpecialTokens, find_places
from minilm.data.tokenizer import Tokenizer
from minilm.errors import AbsentData, InputError
from minilm.files import DATASET_INFO, user_path
from minilm.leaves import DATASET_INFO_TEXT, STAGES, load_leaf

MOST_NAMED = 32  # the most paths of validation data that get a loss each


def open_sources(
    config: Config,
    flag: str,
    tokenizer: Tokenizer | None = None,
    stored: Sequence[Choices] = (),
    without: Collection[Path] = (),
) -> list[Source]:
    """Open the sources that `flag` names. Refuse a file in the wrong format now, not when training gets to it."""
    groups, sources = weighted(getattr(config, flag), flag), []
    total = sum(weight for weight, _ in groups)
    for place, (weight, paths) in enumerate(groups):
        source = _settled(partial(_open, paths, config, flag, without), config, tokenizer, stored, place)
        sources.append(replace(source, weight=weight / total))
    counts = Counter(file.resolve() for source in sources for file in source.files) if sources[1:] else {}
    for file, times in counts.items():
        if times > 1:
            raise InputError(f"--{flag}: {file} is in two sources, so one would train on what the other holds out")
    return sources


def open_given(config: Config, rows: Any, tokenizer: Tokenizer | None = None, stored: Sequence[Choices] = ()) -> Source:
    def open_as(choices: Choices, _: SpecialTokens) -> Source:
        how = _reading(config, [], choices)[1]
        return _of_rows("the given data", open_rows(rows, how), how)

    return _settled(open_as, config, tokenizer, stored, 0)


def _settled(
    open_as: Callable[[Choices, SpecialTokens], Source],
    config: Config,
    tokenizer: Tokenizer | None,
    stored: Sequence[Choices],
    place: int,
) -> Source:
    """Open a source with the choices that are stored for its fingerprint, or else with new ones."""
    end_token = tokenizer.eos_token if tokenizer else config.eos_token or "<|endoftext|>"
    end_id = tokenizer.eos_id if tokenizer else None
    parses = False if reads_examples(config) else config.parse_special_tokens

    def opened(choices: Choices, is_known: bool) -> Source:
        places = choices.special_tokens if parses is None else {end_token: ANYWHERE} if parses else {}
        source = open_as(choices, special_tokens := SpecialTokens(places, end_token, end_id))
        choices = replace(choices, fingerprint=source.fingerprint, seq_len=choices.seq_len or config.max_seq_len)
        return replace(source, choices=choices, is_known=is_known, special_tokens=special_tokens)

    # The fingerprint depends on the choices, so try those that stood at this place in the mix.
    for likely in stored[place : place + 1] or stored[-1:]:
        with suppress(InputError):
            if likely.is_of((source := opened(likely, is_known=True)).fingerprint):
                return source
    source = opened(Choices(), is_known=False)
    for choices in stored:
        if choices.is_of(source.fingerprint):
            return opened(choices, is_known=True)
    if parses is not None or source.tokenised:
        return source
    # In a file of whole books the special tokens are far apart, so take a larger sample.
    sample = source.sample(16 * order.SAMPLE_BYTES) if any(map(is_a_part, source.usual_sample)) else source.usual_sample
    special_tokens = replace(source.special_tokens, places=find_places(sample, tokenizer, end_token, source.name))
    if special_tokens.tokens and source.files:  # a text file is to be cut where its documents end
        return opened(Choices(special_tokens=dict(special_tokens.places)), is_known=False)
    return replace(source, special_tokens=special_tokens).with_choices(special_tokens=dict(special_tokens.places))


def _open(
    paths: list[str],
    config: Config,
    flag: str,
    without: Collection[Path],
    choices: Choices,
    special_tokens: SpecialTokens,
) -> Source:
    name = (paths[0] if paths else "Python's standard library") + (f" and {len(paths) - 1} more" if paths[1:] else "")
    paths, how, description = _reading(config, paths, choices)
    end_id = special_tokens.end_id if choices.cuts_at_ends else None
    how = replace(how, end_tokens=special_tokens.document_ends(), end_id=end_id, text_suffixes=choices.text_suffixes)
    if any(map(is_hub, paths)):
        if len(paths) > 1:
            raise InputError(f"--{flag}: to mix an hf: data set with others, put a weight before each: 0.7 A 0.3 B")
        if config.dry_run:
            raise AbsentData(f"a dry run does not fetch {paths[0]}")
        return _of_hub(name, paths[0], flag, how, choices.picks_files)

    found = _find(paths, config, flag, how, choices) if paths else Found(standard_library())
    files = [file for file in found.files if not without or file.resolve() not in without]
    if not files:
        raise InputError(f"--val_path covers all of --data_path {name}; leave it out to have a part held out instead")
    # The order of training data depends on where it is cut, so a branch with another context leaves that as it was.
    seq_len = (flag == "data_path" and choices.seq_len) or config.max_seq_len
    source = _of_files(name, files, found, flag, how, seq_len, paths)
    source = replace(source, fingerprint=source.fingerprint + description)
    validation = partial(_of_files, name, found.validation, found, "val_path", how, config.max_seq_len)
    return replace(source, open_validation=validation) if found.validation else source


def _find(paths: list[str], config: Config, flag: str, how: Reading, choices: Choices) -> Found:
    found = find_files(paths, flag, choices.text_suffixes or PROSE, choices.picks_files)
    if not reads_examples(config) and not choices.fingerprint and choices.picks_files:
        require_most_text(found, paths, flag)
    for files in (found.files, found.validation) if choices.picks_files else ():
        copies = find_copies(files, how, within_folders=bool(config._vision))  # records name the pictures beside them
        found.passed_over |= dict.fromkeys(sorted(copies), "as a copy")
        files[:] = [file for file in files if file not in copies]
    return found


def _of_files(
    name: str, files: list[Path], found: Found, flag: str, how: Reading, seq_len: int, paths: Sequence[str] = ()
) -> Source:
    watch, piece_size = FileWatch(files), order.piece_size(sum(file.stat().st_size for file in files), seq_len)
    opened = _open_files(files, found, replace(how, piece_size=piece_size))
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
    source = Source(
        name,
        BlockCorpus(readers, piece_size) if seeks else StreamedCorpus(list(chain(*parts.values()))),
        fingerprint(files),
        files=files,
        passed_over=found.passed_over,
        part_sizes=[file.stat().st_size / len(own) for file, own in parts.items() for _ in own],
        tokenised=bool(tokens),
        watch=watch,
        notices=how.notices,
        by_file=list(parts.values()) if shares_by_file else [],
        paths_by_file=[_given_for(file, paths) or name for file in files] if shares_by_file else [],
    )
    if not how.max_samples:
        return source
    by_path: dict[str | None, list[Part]] = defaultdict(list)
    for file, each in opened.items():
        by_path[_given_for(file, paths)] += as_parts(each)
    return source.first(how.max_samples, list(by_path.values()))


def _of_hub(name: str, path: str, flag: str, how: Reading, has_splits: bool = False) -> Source:
    rows = open_hub(path, flag, how)
    validation = partial(_of_hub, name, rows.validation, "val_path", how) if rows.validation and has_splits else None
    return replace(_of_rows(name, rows, how), open_validation=validation)


def _given_for(file: Path, paths: Sequence[str]) -> str | None:
    """Return the user's path that holds `file`: None for a glob, or for many shards that the shell has listed."""
    few = paths if len(paths) <= MOST_NAMED else []
    return next((path for path in few if file.absolute().is_relative_to(user_path(path).absolute())), None)


def _reading(config: Config, paths: list[str], choices: Choices) -> tuple[list[str], Reading, str]:
    """Return the paths to open, how to read them, and what that adds to their fingerprint."""
    how = Reading(config.text_field, config.encoding, config.quoting, max_samples=config.max_samples)
    if reader := STAGES[config.stage].reader:
        paths, choose, description = load_leaf(reader)(paths, config, choices)
        return paths, replace(how, text_field=None, choose=choose), description
    if any(f"{DATASET_INFO}:" in path for path in paths):
        paths, fields = load_leaf(DATASET_INFO_TEXT)(paths)
        how = replace(how, text_field=config.text_field or fields)
    return paths, replace(how, as_release_1=choices.as_release_1), ""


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


def _of_rows(name: str, rows: Rows, how: Reading) -> Source:
    source = Source(
        name,
        StreamedCorpus(rows.parts, sized=rows.total is not None),
        rows.fingerprint,
        part_sizes=[file.stat().st_size for file in rows.files],
        tokenised=_is_tokenised(rows.parts),
        watch=FileWatch(rows.files),
        notices=how.notices,
    )
    return source.first(how.max_samples, [rows.parts]) if how.max_samples else source


def check_samples(sources: Sequence[Source], flag: str, max_bad_records: float) -> None:
    """Refuse data whose sample is bad."""
    for source in sources:
        require_every_field(source)
        tally = Tally.of(source.usual_sample, examples=2)
        tally.require_documents(f"--{flag} {source.name}")
        tally.check(max_bad_records, fraction_read=min(1, order.SAMPLE_BYTES / (source.corpus.size or 1)))


def require_every_field(source: Source) -> None:
    advised = [item for item in source.usual_sample if isinstance(item, Skipped) and item.advice]
    if advised:
        first = min(advised, key=lambda item: (-len(item.reason), item.place))  # of those that name the most
        raise InputError(f"{first.describe()}; {first.advice}")


def named_tokenizer(config: Config) -> Tokenizer | None:
    parses = bool(config.parse_special_tokens)
    return Tokenizer.load(config.tokenizer, config.eos_token, config.bos_token, parses) if config.tokenizer else None


def new_tokenizer(config: Config, sources: Sequence[Source]) -> Tokenizer:
    """Train a tokenizer on a sample of the sources."""
    for source in sources:
        if source.tokenised:
            raise InputError(f"{source.name} holds token ids, not text; give --tokenizer the one that made them")
    samples = [source.split(source.sample(round(TRAINING_BYTES * source.weight))) for source in sources]
    texts = [item.text for sample in samples for item in sample if isinstance(item, Piece)]
    entries, parses = config.vocab_size or DEFAULT_VOCAB_SIZE, bool(config.parse_special_tokens)
    new = train_tokenizer(texts, entries, config.eos_token, parse_special_tokens=parses)
    return Tokenizer(new.definition, new.eos_token, config.bos_token, parses)
