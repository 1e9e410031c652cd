"""Special tokens that are spelt out between or around documents, as in TinyStories' and MiniMind's files.

A sample of a source shows in which place each stands. There it is that token, and anywhere else it is text.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from minilm.data.digests import is_a_part
from minilm.data.items import Item, Piece
from minilm.data.tokenizer import EOS_TOKENS, RESERVED, Tokenizer, any_of
from minilm.errors import InputError

# Common spellings, which separate documents even if the tokenizer has other ones.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "</s>", "<eos>", "<eod>", "<｜end▁of▁sentence｜>")
_STARTS = ("<|startoftext|>", "<|begin_of_text|>", "<|im_start|>", "<s>", "<bos>", "<｜begin▁of▁sentence｜>")

ANYWHERE, AS_TEXT = "anywhere", "as text"
_SPECIAL_TOKEN = (
    r"(?:<\|\w+\|>|<｜[^<>]+｜>|<(?:/?s|bos|eos|eod|[A-Z_]{3,})>|\[[A-Z]{3}\])"  # a neighbour; no HTML tag is one
)
_LINE_START, _LINE_END = rf"(?:\A|\n|{_SPECIAL_TOKEN})[ \t]*", rf"[ \t\r]*(?:\Z|\n|{_SPECIAL_TOKEN})"
_SENTENCE_END = r"(?:[.!?]|。|！|？)(?:[\"']|”|’)?\s*"
# The text before and after a special token in each place, narrowest first. These are also matched against bytes.
_PLACES = {
    "before each record": (rf"(?:\A|{_SPECIAL_TOKEN})\s*", ""),
    "after each record": ("", rf"\s*(?:\Z|{_SPECIAL_TOKEN})"),
    "on a line of its own": (_LINE_START, _LINE_END),
    "at the end of a line": ("", _LINE_END),
    "at the start of a line": (_LINE_START, ""),
    "between sentences": (rf"(?:\A\s*|\n|{_SENTENCE_END}|[!-~]|…)", r"(?! +[a-z]|[\"'`](?!\w)|[),.])"),
    "between lower-case sentences": (r"(?:\A| [.!?]) ", r"(?: |\Z)"),
}
_BEFORE = {place: re.compile(rf"{before}\Z") for place, (before, _) in _PLACES.items()}
_AFTER = {place: re.compile(after) for place, (_, after) in _PLACES.items()}
_NEXT_TURN = re.compile(r"\s*<\|(im_start\|>)?(user|assistant|tool)[\n|]")  # of the same conversation


def _stands(match: re.Match[str], place: str) -> bool:
    if place not in _PLACES:
        return place == ANYWHERE
    text, (start, end) = match.string, match.span()
    return bool(_AFTER[place].match(text, end) and _BEFORE[place].search(text, max(0, start - 48), start))


def find_places(sample: Sequence[Item], tokenizer: Tokenizer | None, end_token: str, name: str) -> dict[str, str]:
    """Return, for each special token that the sample spells, the place in which it is read as that token."""
    own = tokenizer.special_tokens if tokenizer else [end_token, *RESERVED]
    # `<unk>` and `[MASK]` are common in text, where they frame nothing.
    framing = [token for token in own if not re.search("unk|mask|pad", token, re.IGNORECASE)]
    spelling = re.compile(any_of({*_ENDS, *_STARTS, *framing, end_token}))
    pieces = [item for item in sample if isinstance(item, Piece)]
    found = defaultdict(list)
    for number, piece in enumerate(pieces):
        for match in spelling.finditer(piece.text):
            found[match[0]].append((number, match))
    places = {}
    for token, matches in sorted(found.items()):
        place, share = _place(matches, pieces)
        if 0.1 <= share < 0.5 and token in own:
            raise InputError(
                f"{token} stands like a special token in {share:.0%} of a sample of {name}, but not in the rest; give "
                "--parse_special_tokens true to read it as that token, or --parse_special_tokens false to keep it text"
            )
        places[token] = place if share >= 0.5 else AS_TEXT
    if places.get("<s>") == AS_TEXT and places.get("</s>") == "between sentences":  # HTML's, which strike text through
        places["</s>"] = AS_TEXT
    return {token: place for token, place in places.items() if place != AS_TEXT or token in own}


def _place(matches: list[tuple[int, re.Match[str]]], pieces: list[Piece]) -> tuple[str, float]:
    """Return where one token's matches stand, and in what share of the documents: 0 if they look like mentions."""
    places = list(_PLACES)[2 if any(map(is_a_part, pieces)) else 0 :]  # a part's ends are not a record's
    standing = [(number, [place for place in _PLACES if _stands(match, place)]) for number, match in matches]
    # Each piece has one vote, which its matches share, so that one document cannot decide for all.
    shares = Counter(number for number, _ in matches)
    votes = {place: sum(1 / shares[number] for number, own in standing if place in own) for place in places}
    deliberate = sum(1 / shares[number] for number, own in standing if own)
    place = next((place for place in places if votes[place] > 2 / 3 * deliberate), AS_TEXT)
    marked = [number for number, own in standing if place in own]
    needed = 0 if place.endswith("record") else 0.5 if len(marked) >= 10 else 0.99  # a few must all agree
    if not marked or votes[place] < needed * len(shares):
        return AS_TEXT, 0

    # A mention may well end a line or follow a sentence, so there it takes many, or some at a document's very end.
    parts = [pieces[number] for number in set(marked) if is_a_part(pieces[number])]
    framed = {number for number, match in matches if _frames(match, pieces[number])}
    is_clear = len(framed) >= len(set(marked)) / 2 or (bool(parts) and (len(marked) >= 10 or bool(framed)))
    if not (is_clear or place == "on a line of its own"):
        return AS_TEXT, 0
    if sum(piece.size for piece in parts) >= sum(piece.size for piece in pieces) / 10:  # whatever lies beside them
        return place, 1
    count, documents = len(set(marked)), max(1, sum(piece.ends_document for piece in pieces))
    is_usual = count >= documents / 2 and count >= min(2, documents)
    return place, count / documents if is_usual or (count >= 10 and votes[place] >= 0.9 * len(shares)) else 0


def _frames(match: re.Match[str], piece: Piece) -> bool:
    is_first, is_last = (_stands(match, place) for place in ("before each record", "after each record"))
    return (piece.starts_document and is_first) or (piece.ends_document and is_last)


@dataclass(frozen=True)
class SpecialTokens:
    places: Mapping[str, str] = field(default_factory=dict)  # by spelling
    end_token: str = ""  # the tokenizer's
    end_id: int | None = None

    def __str__(self) -> str:
        if ANYWHERE in self.places.values():
            return "every special token, wherever it is spelt"
        return ", ".join(f"{token} {place}" for token, place in self.places.items())

    @cached_property
    def tokens(self) -> list[str]:
        return [token for token, place in self.places.items() if place != AS_TEXT]

    def document_ends(self) -> dict[str, str]:
        """Return, for each special token that ends a document, a pattern whose one group matches just after it."""
        if ANYWHERE in self.places.values():  # stored runs were cut at the usual ones, whatever their tokenizer's was
            return {token: f"{re.escape(token)}()" for token in EOS_TOKENS}
        ends = {token: _PLACES[self.places[token]] for token in self.tokens if token in (*_ENDS, self.end_token)}
        return {token: f"{before}{re.escape(token)}()(?={after})" for token, (before, after) in ends.items()}

    def split(self, piece: Piece) -> Iterator[Piece]:
        """Yield a piece's documents, with special tokens moved from the text to `marks`. Drop blank documents."""
        text, starts, at = "", piece.starts_document, 0
        marks: list[tuple[int, str]] = []
        for match in re.finditer(any_of(self.tokens), piece.text):
            token, place = match[0], self.places[match[0]]
            if not _stands(match, place):
                continue
            text, at = text + piece.text[at : match.start()], match.end()
            marks.append((len(text), token))
            if place == ANYWHERE or (token in (*_ENDS, self.end_token) and not _NEXT_TURN.match(piece.text, at)):
                if text.strip() or not starts:
                    yield Piece(text, True, len(text.encode()), starts, tuple(marks))
                text, starts, marks = "", True, []
        text += piece.text[at:]
        if not at:
            yield piece
        elif text.strip() or not starts or (marks and not piece.ends_document):
            yield Piece(text, piece.ends_document, len(text.encode()), starts, tuple(marks))
