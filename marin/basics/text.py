"""The one place where the bytes of a user's file become text: corpora, tasks, tables, YAML and the browser's viewer."""

import codecs

from marin.errors import MarinError

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
SPREADSHEET = (*UNICODE, "ascii", "cp1252")  # Excel's plain "CSV" is in Windows-1252
# Unmarked UTF-16 is known by its ASCII characters. A shorter head often has no space or punctuation to show the byte
# order, and a longer one drowns the few that a Chinese or Thai text has.
HEAD_BYTES = 128
_FEWEST_BYTES = 20  # chardet looks at no fewer than five characters
BYTE_ORDER_MARK = "\ufeff"

# Decoding with `errors=MARK_INVALID` puts `INVALID` in the place of bad bytes, so that a reader can name their line.
INVALID, MARK_INVALID = "\udcff", "marin.mark_invalid"
codecs.register_error(MARK_INVALID, lambda error: (INVALID, error.end))


def encoding_of(head: bytes, promised: tuple[str, ...] = UNICODE) -> str:
    """Which of the `promised` encodings a file that starts with `head` is in. UTF-8, if nothing speaks for another."""
    # https://github.com/chardet/chardet recognises UTF-16 by its zero bytes. charset-normalizer goes by how the text
    # looks, and can take a UTF-8 file with one bad byte for Chinese in UTF-16.
    import chardet

    sample = head if len(head) >= _FEWEST_BYTES else (head * _FEWEST_BYTES)[:_FEWEST_BYTES]
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=promised, no_match_encoding=None)
    # It names no encoding for text that has a control character or a bad byte, and what follows ASCII may be UTF-8.
    return "utf-8" if found["encoding"] in (None, "ascii") else checked_encoding(found["encoding"])


def checked_encoding(name: str) -> str:
    """Python's name for an encoding. Every reader drops a byte-order mark itself, so `utf-8-sig` is `utf-8`."""
    try:
        b"text".decode(name, MARK_INVALID)
    except (LookupError, ValueError):
        raise MarinError(
            f"`encoding` is {name[:40]!r}, and must be one such as utf-8, utf-16-le, cp1252 or shift_jis."
        ) from None
    return codecs.lookup(name).name.removesuffix("-sig")


def decoded(content: bytes, encoding: str, what: str, remedy: str) -> str:
    """The text of a small file. If it is not text in that encoding, the error calls it `what` and gives `remedy`."""
    text = content.decode(encoding, MARK_INVALID).removeprefix(BYTE_ORDER_MARK)
    if faults := [text.index(character) for character in (INVALID, "\0") if character in text]:
        line = text.count("\n", 0, min(faults)) + 1
        raise MarinError(f"{what} is not a text file in {encoding.upper()}, as line {line} shows. {remedy}")
    return text


def without_lone_surrogates(text: str) -> str:
    """Replace each half of a surrogate pair with U+FFFD. JSON can spell one, as scraped text does, and UTF-8 cannot."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
