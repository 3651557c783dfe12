"""The corpus's tokenizer: trained on the sources, or copied from a hub or a folder."""

import errno
import glob
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marin import Context, ExecutorStep, Input, added, source, unhashed
from marin.data.stored.shards import list_shards, read_json, write_json
from marin.data.tokens.settings import (
    WHOLE_TOKENIZER,
    corrected_for_settings,
    read_object,
    read_settings,
    write_settings,
)
from marin.data.tokens.special import Description, mark_special, reachable_specials
from marin.errors import MarinError
from marin.executor.planning.corrections import corrected
from marin.executor.store.storage import absolute, to_path
from marin.executor.upkeep.named import Prefix, Result, result_file

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER = "tokenizer.json"
_INFO = "info.json"
_SETTINGS = ("config.json", "special_tokens_map.json", "tokenizer_config.json")  # a later file overrides
TOKENIZER_FILES = (TOKENIZER, *_SETTINGS)
_USUAL_TOKENS = {
    "bos": ("<|begin_of_text|>", "<|bos|>", "<bos>", "<s>", "[CLS]", "[BOS]"),
    "eos": ("<|end_of_text|>", "<|endoftext|>", "<|eos|>", "<eos>", "</s>", "[SEP]", "[EOS]"),
}
SAMPLE_BYTES_PER_TOKEN = 3000


@dataclass(frozen=True)
class TokenizerInfo:
    vocab_size: int
    bos_id: int
    eos_id: int


@dataclass(frozen=True)
class TrainTokenizerConfig:
    sources: tuple[Input, ...]
    vocab_size: int


@dataclass(frozen=True)
class CopyTokenizerConfig:
    """Either a hub's `name` (or `name@revision`), or the JSON `files` of a folder."""

    name: str | None
    files: Input | None
    vocab_size: int
    bos_token: str | None
    eos_token: str | None
    padded: bool = added(False)  # `vocab_size` is a model's, which may have rows to spare
    known_plain: bool = unhashed(False)  # the plan saw a tokenizer that is not random and reaches no special token


def read_tokenizer(result: Result, *, prefix: Prefix = None) -> TokenizerInfo:
    """The vocabulary's size and its document markers. The tokenizer itself is the result's tokenizer.json."""
    return TokenizerInfo(**read_json(result_file(result, _INFO, prefix)))


def load_tokenizer(result: Input) -> "Tokenizer":
    """The tokenizer as it is stored, for decoding and for exports. To encode text, pass it to `plain_tokenizer`."""
    from tokenizers import Tokenizer

    return Tokenizer.from_buffer((result.path / TOKENIZER).read_bytes())


def train_bpe(config: TrainTokenizerConfig, ctx: Context) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    from marin.data.stored.documents import sample_sources

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=config.vocab_size,
        special_tokens=["<|bos|>", "<|eos|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    samples = sample_sources([list_shards(s) for s in config.sources], config.vocab_size * SAMPLE_BYTES_PER_TOKEN)
    # Merging is quadratic in a word's length, so a document without spaces must not arrive whole.
    texts = (text.decode() for sample in samples for text in sample.texts)
    tokenizer.train_from_iterator(
        (text[i : i + 10_000] for text in texts for i in range(0, len(text), 10_000)), trainer
    )
    save_tokenizer(tokenizer, TokenizerInfo(config.vocab_size, bos_id=0, eos_id=1), ctx)


def corrected_for_special_tokens[F](tokenizers: Callable[[Any], Iterable[Input]] | None = None) -> Callable[[F], F]:
    """The correction for a step that encodes text. `tokenizers` finds them in its config, unless it copies one."""

    def affects(stored: Any) -> bool:
        steps = [result.step for result in tokenizers(stored.config)] if tokenizers else []
        configs = [step.config for step in steps if step] if tokenizers else [stored.config]
        return any(isinstance(config, CopyTokenizerConfig) and not config.known_plain for config in configs)

    return corrected("plain-tokens", "a tokenizer could be random, or read text as special tokens", affects=affects)


@corrected_for_settings(lambda stored: stored.config.padded)
@corrected_for_special_tokens()
def copy_tokenizer(config: CopyTokenizerConfig, ctx: Context) -> None:
    if config.files:
        label, files = str(config.files.path), {file.name: file for file in config.files.files}
        find: Callable[[str], Any] = files.get
    else:
        label, find = str(config.name), lambda name: hub_file(str(config.name), name, optional=name in _SETTINGS)
    stated = config.bos_token, config.eos_token
    save_tokenizer(*checked_tokenizer(find, label, config.vocab_size, *stated, padded=config.padded), ctx)
    # Only a model's tokenizer brings its settings. A model that starts from nothing has learnt no chat template.
    if config.padded and ctx.may_correct(WHOLE_TOKENIZER):
        write_settings(read_settings(find, label), ctx.output)


def checked_tokenizer(
    find: Callable[[str], Any],
    label: str,
    vocab_size: int,
    bos_token: str | None = None,
    eos_token: str | None = None,
    *,
    padded: bool,
) -> tuple["Tokenizer", TokenizerInfo]:
    """A published tokenizer as Marin stores it, and its markers. `find` gives its file of a name, or None."""
    from tokenizers import Tokenizer

    description = _description(find(TOKENIZER), label)
    settings: dict[str, Any] = {}
    for file in filter(None, map(find, _SETTINGS)):
        settings |= {key: value for key, value in read_object(file, label).items() if value is not None}
    try:
        mark_special(description, settings)
        description["model"].pop("dropout", None)  # BPE's, which gives other tokens each time
        tokenizer = Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # the library raises nothing more specific
        raise MarinError(f"The tokenizer.json of {label} cannot be loaded: {error}") from None
    size = _vocab_size(description)
    if padded and size > vocab_size:
        raise MarinError(f"The tokenizer has {size} tokens, and its model only {vocab_size}. Use a matching pair.")
    if size != vocab_size and not padded:
        raise MarinError(f"`vocab_size` is {vocab_size}, but {label} has {size} tokens. Set it to {size}.")

    eos_id = _marker_id(tokenizer, "eos", eos_token, settings)
    if eos_id is None:
        raise MarinError(f"{label} does not say which token ends a document. Name it as `eos_token` in the data file.")
    bos_id = _marker_id(tokenizer, "bos", bos_token, settings)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, TokenizerInfo(vocab_size, eos_id if bos_id is None else bos_id, eos_id)


def _marker_id(tokenizer: "Tokenizer", marker: str, stated: str | None, settings: dict[str, Any]) -> int | None:
    """The id of BOS or EOS: the token that the user states, else the one in the settings, else one of a usual name."""
    token = stated or settings.get(f"{marker}_token")
    if token:
        token = token["content"] if isinstance(token, dict) else token
        if tokenizer.token_to_id(token) is None:
            raise MarinError(f"The tokenizer has no token {token!r}. Set `{marker}_token` to one that it has.")
        return tokenizer.token_to_id(token)
    added = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
    if settings.get(f"{marker}_token_id") in added.values():
        return settings[f"{marker}_token_id"]
    return next((added[token] for token in _USUAL_TOKENS[marker] if token in added), None)


def save_tokenizer(tokenizer: "Tokenizer", info: TokenizerInfo, ctx: Context) -> None:
    (ctx.output / TOKENIZER).write_bytes(tokenizer.to_str().encode())
    write_json(ctx.output / _INFO, asdict(info))


def is_folder(model: str) -> bool:
    """Whether `model` is a path or a URL, as opposed to a name on the hub."""
    return "://" in model or model.startswith(("/", ".")) or os.path.exists(model)


def folder_files(folder: str, suffix: str) -> Input:
    """The folder's files with this ending. A `*` or `[` in the folder's own name is not taken for a wildcard."""
    return source(f"{glob.escape(absolute(folder))}/*{suffix}")


def hub_file(
    model: str,
    name: str,
    *,
    cached_first: bool = False,
    cached_only: bool = False,
    optional: bool = False,
    offline: str = "`vocab_size` in the data file",
) -> Path | None:
    """A file of the hub's `model` (or `model@revision`), or None if it has none of that name.

    An `optional` one is also None if the hub does not answer, and with `cached_only` the hub is never asked.
    `offline` is what would let a plan do without the file.
    """
    import huggingface_hub as hub

    repository, _, revision = model.partition("@")
    try:
        cached = (cached_first or cached_only) and hub.try_to_load_from_cache(
            repository, name, revision=revision or None
        )
        if isinstance(cached, str):
            return Path(cached)
        if cached_only or cached is hub._CACHED_NO_EXIST:  # public, despite its name
            return None
        return Path(hub.hf_hub_download(repository, name, revision=revision or None))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub's client has no one exception for offline, refused and misspelt
        if optional and isinstance(error, hub.errors.LocalEntryNotFoundError):
            return None
        raise MarinError(
            f"{model!r} is no folder, and the Hugging Face hub did not give its {name} ({str(error).splitlines()[0]}). "
            "Check the name. If the model is gated, accept its terms and set HF_TOKEN. "
            f"To plan offline, state {offline}."
        ) from error


def _description(file: Any, label: str) -> Description:
    try:
        if file is None or not file.exists():
            raise MarinError(f"{label} has no tokenizer.json. transformers' `save_pretrained` writes one.")
        description = json.loads(file.read_bytes())
        _vocab_size(description)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise MarinError(f"The tokenizer.json of {label} is not a Hugging Face tokenizer ({error!r}).") from None
    except OSError as error:
        if error.errno not in (errno.ENAMETOOLONG, errno.EACCES, errno.EISDIR):  # an outage is waited out
            raise
        raise MarinError(f"Cannot read the tokenizer.json of {label[:200]}: {error.strerror}.") from None
    return description


def _vocab_size(description: Description) -> int:
    vocabulary = description["model"]["vocab"]
    ids = vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary))
    return 1 + max([*ids, *(token["id"] for token in description.get("added_tokens") or ())])


def _is_plain(description: Description) -> bool:
    """Whether every release has encoded text with it in the same way."""
    try:
        has_others = not all(token["special"] for token in description.get("added_tokens") or ())
        return not (description["model"].get("dropout") or has_others or reachable_specials(description))
    except (LookupError, TypeError, ValueError):  # the step says what is wrong with the file
        return False


def train_tokenizer(name: str, sources: tuple[Input, ...], vocab_size: int) -> ExecutorStep:
    """A step that trains a byte-level BPE on a sample of the sources."""
    return ExecutorStep(name, train_bpe, TrainTokenizerConfig(sources, vocab_size), version="1")


def existing_tokenizer(
    name: str, location: str, vocab_size: int | None = None, bos_token: str | None = None, eos_token: str | None = None
) -> ExecutorStep:
    """A step that copies a tokenizer into the store. Without `vocab_size`, planning reads it to learn its size."""
    folder = (location.removesuffix(TOKENIZER).rstrip("/") or ".") if is_folder(location) else None
    known_plain = False
    if not vocab_size:
        file = to_path(folder) / TOKENIZER if folder else hub_file(location, TOKENIZER, cached_first=True)
        description = _description(file, folder or location)
        vocab_size, known_plain = _vocab_size(description), _is_plain(description) and not (bos_token or eos_token)
    on_hub, files = (None, folder_files(folder, ".json")) if folder else (location, None)
    config = CopyTokenizerConfig(on_hub, files, vocab_size, bos_token, eos_token, known_plain=known_plain)
    return ExecutorStep(name, copy_tokenizer, config, version="1")


def model_tokenizer(name: str, files: Input, vocab_size: int) -> ExecutorStep:
    """A step that takes the tokenizer of an open model, whose embedding has `vocab_size` rows."""
    config = CopyTokenizerConfig(None, files, vocab_size, None, None, padded=True)
    return ExecutorStep(name, copy_tokenizer, config, version="1")
