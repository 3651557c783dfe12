"""From a source's files to shards of documents: dividing the work, and judging each record."""

import contextlib
import dataclasses
import math
import reprlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from upath import UPath

from marin import Context, Lost, Preempted
from marin.basics.delimited import may_be_several_rows
from marin.basics.number_text import parse_score
from marin.basics.text import without_lone_surrogates
from marin.data.reading.formats import BadRecord, Request, missing_field
from marin.data.reading.names import data_files, ending_of, format_of
from marin.data.reading.pieces import FilePiece, cut, described, open_piece, surveyed
from marin.data.reading.resumption import Resumption
from marin.data.reading.step_files import written_files
from marin.data.reading.streams import utf8_chunks
from marin.data.spec import MEGABYTE, ReadConfig, Transform
from marin.data.stored.documents import Document, write_documents
from marin.data.stored.shards import Json, fetch_all, write_stats
from marin.errors import MarinError

# This many files of one size keep a machine busy, so only a larger share of a source is worth extra work to cut.
MANY_FILES = 16
SKIPPED_SAMPLES = 10
_UNPACKED = "unpacked"
# A bucket can serve every core of a cluster at once. The hub and web servers cannot.
_DOWNLOADS_AT_ONCE = {"hf": 64, "http": 64, "https": 64}


class _WrongCutError(Exception):
    """A guessed range holds a bad record. Only reading the file whole can tell whether it is the file's fault."""


@dataclass(frozen=True)
class Interpreter:
    """Makes documents of records that are not texts, such as chats. It sees a record after any transform."""

    document: Callable[[Any, str], str | BadRecord]  # given a record, and its file and line
    headings: tuple[str, ...]  # the fields that it knows, in lower case


@dataclass
class _Tally:
    empty: int = 0
    skipped: int = 0
    dropped: int = 0  # by the transform
    samples: list[Json] = field(default_factory=list)
    joined: str | None = None  # where the first record is that could also be several rows


def ingest(config: ReadConfig, ctx: Context, interpreter: Interpreter | None = None) -> None:
    source = config.files
    given, repairs = source.files_and_repairs() if source.url else (written_files(source, config.pattern), {})
    files, paperwork = data_files(given, config.format)
    if paperwork:
        print(
            f"Left out as no data: {', '.join(file.name for file in paperwork[:20])}{', ...' * (len(paperwork) > 20)}"
        )
    fields = (config.text_field, config.score_field) if config.score_field else (config.text_field,)
    limit = int(config.max_document_megabytes * MEGABYTE)
    whole, headings = bool(config.transform or interpreter), interpreter.headings if interpreter else ()
    request = Request(fields, limit, config.encoding, config.delimiter, config.quoted, whole, headings)
    sizes = fetch_all(lambda file: file.stat().st_size, files)
    pieces = [FilePiece(file, file, size, request, config.format) for file, size in zip(files, sizes, strict=True)]
    # A file of no known format fails the step now, and not after the others have been read.
    for piece in {ending_of(p.file.name): p for p in pieces if not (config.format or format_of(p.file.name))}.values():
        with open_piece(piece):
            pass

    shards, total = [], _Tally()
    results = dict(_read_all(config, interpreter, pieces, Resumption(ctx, files, repairs)))
    for part, summary in results.items():
        shards += [{"part": part, **shard} for shard in summary["shards"]]
        total.empty += summary["empty"]
        total.skipped += summary["skipped"]
        total.dropped += summary.get("dropped", 0)
        total.samples = (total.samples + summary["samples"])[:SKIPPED_SAMPLES]
    if total.skipped > config.max_bad_records:
        first = total.samples[0]
        raise MarinError(
            f"{total.skipped} records are bad, and `max_bad_records` allows {config.max_bad_records}. "
            f"The first is in {first['file']}, {first['place']}: {first['problem']}."
        )
    if not shards and total.dropped:
        raise MarinError(f"The transform has left out every document of {config.files.label}. Return text for some.")
    if not shards:
        raise MarinError(
            f"{files[0]}{' and the other files' if files[1:] else ''}: the source is empty, with no document in it "
            f"({total.empty} without text, {total.skipped} skipped). Check its `url`"
            + ("." if interpreter else " and `text_field`.")
        )
    if joined := next((summary["joined"] for summary in results.values() if "joined" in summary), None):
        ctx.warn(
            f"{joined}: quotation marks make one record of several lines, which could also be rows of their own. "
            "Set `quoted: false` if they are, or `quoted: true` if this is right."
        )
    dropped = {"dropped": total.dropped} if config.transform else {}
    write_stats(ctx.output, shards, empty=total.empty, skipped=total.skipped, skipped_samples=total.samples, **dropped)
    for part in [name for name in ctx.parts if name not in results]:
        ctx.prune(part)


def _read_all(
    config: ReadConfig, interpreter: Interpreter | None, files: list[FilePiece], run: Resumption
) -> list[tuple[str, Json]]:
    """Each task's part and summary, in the order of the files."""
    shard_bytes, total = int(config.shard_megabytes * MEGABYTE), sum(map(run.first_size, files))
    at_once = _DOWNLOADS_AT_ONCE.get(files[0].file.protocol)
    large = {file.original for file in files if run.first_size(file) * MANY_FILES > total}
    files = list(fetch_all(lambda file: surveyed(file, shard_bytes, is_large=file.original in large), files))
    packed = [file for file in files if file.original in large and file.plain is False]
    copies = run.map_shards(_unpack, packed, _UNPACKED, at_once, same=run.before_repairs([[file] for file in packed]))
    unpacked = {
        file: dataclasses.replace(
            file,
            file=run.ctx.parts[part] / _UNPACKED,
            size=summary["bytes"],
            plain=True,
            request=dataclasses.replace(file.request, encoding="utf-8"),
        )
        for file, (part, summary) in zip(packed, copies, strict=True)
    }

    def divide(file: FilePiece) -> list[FilePiece]:
        return cut(unpacked.get(file, file), shard_bytes, guess=file.original in large)

    tasks = _gather([piece for pieces in fetch_all(divide, files) for piece in pieces], shard_bytes)
    # At its first size, a repaired file may have been the last of the task before.
    parts = run.map_shards(
        _read_pieces,
        [(config, interpreter, task) for task in tasks],
        "shard",
        at_once,
        same=run.before_repairs(tasks) - 1,
    )
    done = list(zip(tasks, parts, strict=True))

    failed = {task[0].original for task, (_, summary) in done if not summary}
    again = [unpacked.get(file, file) for file in files if file.original in failed]
    reread = run.map_shards(_read_pieces, [(config, interpreter, [file]) for file in again], "whole", at_once, same=0)
    whole = dict(zip((file.original for file in again), reread, strict=True))
    return [
        whole.get(task[0].original, result)
        for task, result in done
        if task[0].original not in whole or task[0].start == 0
    ]


def _unpack(piece: FilePiece, folder: UPath) -> Json:
    with (folder / _UNPACKED).open("wb") as plain:
        for chunk in utf8_chunks(piece.file, str(piece.original), piece.format, piece.request.encoding):
            plain.write(chunk)
        return {"bytes": plain.tell()}


def _gather(pieces: list[FilePiece], shard_bytes: int) -> list[list[FilePiece]]:
    """Group small files into tasks. This depends only on the files, so any number of workers gives the same shards."""
    tasks: list[list[FilePiece]] = []
    room = -1
    for piece in pieces:
        size = piece.size if piece.end is None else shard_bytes + 1
        if size > room:
            tasks.append([])
            room = shard_bytes
        tasks[-1].append(piece)
        room -= size
    return tasks


def _read_pieces(task: tuple[ReadConfig, Interpreter | None, list[FilePiece]], folder: UPath) -> Json:
    """Writes the pieces' documents as shards. The summary is empty if a guessed range could not be read."""
    config, interpreter, pieces = task
    tally = _Tally()
    documents = _documents(pieces, config.max_bad_records, config.transform, interpreter, tally)
    try:
        shards = write_documents(folder, documents, config.shard_megabytes * MEGABYTE)
    except _WrongCutError:
        return {}
    # An ordinary part has the same bytes in every release.
    wanted = {"dropped": config.transform, "joined": tally.joined}
    return {"shards": shards, **{key: figure for key, figure in vars(tally).items() if wanted.get(key, True)}}


def _documents(
    pieces: list[FilePiece], allowed: int, transform: Transform | None, interpreter: Interpreter | None, tally: _Tally
) -> Iterator[Document]:
    logged = set()
    for piece in pieces:
        with open_piece(piece) as (content, request, records):
            if piece.plain is None and not piece.start and (how := described(content, request)) not in logged:
                logged.add(how)
                print(f"{piece.original} is {how}.")
            for line, record in records:
                layout = None if tally.joined or isinstance(record, BadRecord) else request.layout
                if layout and may_be_several_rows(record.values(), layout):
                    tally.joined = f"{piece.original.name}, {piece.near_place(line, content.format)}"
                if transform and not isinstance(record, BadRecord):
                    record = _transformed(record, transform, request, any_shape=bool(interpreter))
                    if record is None:
                        tally.dropped += 1
                        continue
                if interpreter and not isinstance(record, BadRecord):
                    where = f"{piece.original.name}, {piece.near_place(line, content.format)}"
                    made = interpreter.document(record, where)
                    record = made if isinstance(made, BadRecord) else {request.fields[0]: made}
                document = record if isinstance(record, BadRecord) else _document(record, request)
                if isinstance(document, BadRecord):
                    if piece.frame:
                        raise _WrongCutError
                    _skip_or_fail(document, piece, content.format, line, allowed, tally)
                elif not document[0] or document[0].isspace():
                    tally.empty += 1
                else:
                    yield document


def _skip_or_fail(bad: BadRecord, piece: FilePiece, kind: str | None, line: int, allowed: int, tally: _Tally) -> None:
    tally.skipped += 1
    if bad.fatal or tally.skipped > allowed:
        remedy = "" if bad.fatal else f" Fix it, or let the source skip more with `max_bad_records` (now {allowed})."
        raise MarinError(f"{piece.original}, {piece.place(line, kind)}: {bad.problem}.{remedy}")
    if len(tally.samples) < SKIPPED_SAMPLES:
        place = piece.near_place(line, kind)
        tally.samples.append({"file": piece.original.name, "place": place, "problem": bad.problem})


def _transformed(record: Any, transform: Transform, request: Request, *, any_shape: bool) -> Any:
    """The record that the transform makes of this one. A fault of the transform is never skipped as a bad record."""
    text_field, *score_fields = request.fields
    name = f"the transform {getattr(transform, '__name__', type(transform).__name__)}"
    scores = {field: _lookup(record if isinstance(record, dict) else {}, field) for field in score_fields}
    try:
        made = transform(record)
    except (Lost, Preempted):
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exception(error)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f" ({frame.filename}, line {frame.lineno})" * (frame.filename != __file__)
        shape = f"whose fields are {reprlib.repr([*record])}" if isinstance(record, dict) else reprlib.repr(record)
        return BadRecord(
            f"{name} raised {type(error).__name__}: {str(error)[:500]}{place} on this record, {shape}. "
            "Mend it, or return None to leave a record out",
            fatal=True,
        )
    if made is None or any_shape:
        return made
    if isinstance(made, str):
        return {text_field: made, **scores}
    if isinstance(made, Mapping) and isinstance(text := _lookup(made, text_field), str):
        own = {field: score for field in score_fields if not isinstance(score := _lookup(made, field), BadRecord)}
        return {text_field: text, **scores, **own}
    return BadRecord(
        f"{name} returned {reprlib.repr(made)}. Return one document, as a string or as a record with a string in "
        f"{text_field!r}, or None to leave it out",
        fatal=True,
    )


def _document(record: Any, request: Request) -> Document | BadRecord:
    if not isinstance(record, dict):
        return BadRecord(f'it is not an object such as {{"{request.fields[0]}": "..."}}')
    scored = len(request.fields) > 1
    if isinstance(text := _lookup(record, request.fields[0]), BadRecord):
        return text
    if isinstance(stated := _lookup(record, request.fields[1]) if scored else None, BadRecord):
        return stated
    if not isinstance(text, (str, bytes)):
        return BadRecord(f"its {request.fields[0]!r} is {'null' if text is None else repr(text)[:40]}, not text")
    try:
        encoded = _utf8(text)
    except UnicodeDecodeError:
        return BadRecord(f"its {request.fields[0]!r} holds bytes that are not UTF-8")
    try:
        score = _score(stated, request.decimal_mark) if scored else math.nan
    except ValueError as problem:
        return BadRecord(f"its {request.fields[1]!r} is {repr(stated)[:40]}, {problem}")
    return request.too_large() if len(encoded) > request.max_bytes else (encoded, score)


def _score(value: Any, decimal_mark: str | None) -> float:
    """A record's score as a number. Raises ValueError with a phrase that the caller puts into its own message."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if decimal_mark != "," and math.isfinite(score := float(value)):
            return score
    try:
        return parse_score(value if isinstance(value, str) else "", decimal_mark)
    except ValueError as problem:
        raise ValueError(f"which {problem}" if "could mean" in str(problem) else "not a number such as 0.75") from None


def _lookup(record: Mapping[str, Any], name: str) -> Any:
    """A field by its name, or a nested one as `outer.inner`."""
    if name in record:
        return record[name]
    outer, _, inner = name.partition(".")
    if inner and isinstance(record.get(outer), dict):
        return _lookup(record[outer], inner)
    return BadRecord(missing_field(name, list(record)))


def _utf8(text: str | bytes) -> bytes:
    if isinstance(text, bytes):
        return text.decode().encode()
    try:
        return text.encode()
    except UnicodeEncodeError:
        return without_lone_surrogates(text).encode()
