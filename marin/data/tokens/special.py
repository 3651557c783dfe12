"""Keeping text from turning into special tokens, and a tokenizer from being random.

Everything here works on a tokenizer's description, which is its parsed tokenizer.json.
"""

import json
import secrets
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizers import Tokenizer

type Description = dict[str, Any]


def special_spellings(description: Description) -> set[str]:
    return {token["content"] for token in description.get("added_tokens") or () if token["special"]}


def spelling_of(description: Description, number: int) -> str:
    added = (token["content"] for token in description["added_tokens"] if token["id"] == number)
    return next(added, None) or next(name for name, own in _vocabulary(description).items() if own == number)


def mark_special(description: Description, settings: dict[str, Any]) -> None:
    """Marks the tokens that transformers' `settings` call special, where tokenizer.json has them as ordinary ones."""
    added = {token["content"]: token for token in description.get("added_tokens") or ()}
    # A single character that stands in for padding, as "!" does in CLIP, is ordinary text all the same.
    if unmarked := {name for name in _named_special(settings) if len(name) > 1} - special_spellings(description):
        vocabulary, flags = _vocabulary(description), ("single_word", "lstrip", "rstrip", "normalized")
        for name in sorted(unmarked & (vocabulary.keys() | added.keys())):
            known = added.get(name) or {"id": vocabulary[name], "content": name, **dict.fromkeys(flags, False)}
            added[name] = known | {"special": True}
        description["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])


def _named_special(settings: dict[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        members = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
        if key == "added_tokens_decoder":
            tokens = [token for token in members if isinstance(token, dict) and token.get("special")]
        else:
            tokens = members if key.endswith("special_tokens") else [value] if key.endswith("_token") else []
        names = (token.get("content") if isinstance(token, dict) else token for token in tokens)
        yield from (name for name in names if isinstance(name, str))


def reachable_specials(description: Description, markers: Collection[str] = ()) -> set[str]:
    """The special tokens that the model could pick for a piece of text, as it picks any entry of its vocabulary.

    `tokenizers` can be told not to look for added tokens, but that does not take them out of the vocabulary. `markers`
    are BOS and EOS, which count as special whatever the description says.
    """
    model = description["model"]
    unknown = model["vocab"][model["unk_id"]][0] if model.get("unk_id") is not None else model.get("unk_token")
    vocabulary = model["vocab"] if isinstance(model["vocab"], dict) else [piece for piece, _ in model["vocab"]]
    specials = {*special_spellings(description), *markers, unknown}.intersection(vocabulary)
    if "merges" not in model:
        return {name for name in specials if len(name) > 1 or name not in markers}
    # BPE reaches a longer token only by merging two others. A single character has no other spelling, so it stays.
    prefix = model.get("continuing_subword_prefix") or ""
    return {
        name
        for name in specials
        for cut in range(1, len(name))
        if model.get("ignore_merges") or (name[:cut] in vocabulary and prefix + name[cut:] in vocabulary)
    }


def make_plain(description: Description, markers: Collection[str] = (), *, special_tokens: bool = False) -> bool:
    """Switches off BPE's dropout and, unless `special_tokens`, puts the special tokens out of any text's reach.

    Every token keeps its id. Gives whether anything had to change.
    """
    model = description["model"]
    was_random = bool(model.pop("dropout", None))
    if special_tokens:
        return was_random
    added = description.get("added_tokens") or ()
    unmarked = [token for token in added if token["content"] in markers and not token["special"]]
    # An entry cannot be removed without renumbering the rest, so it gets a name that no text will have.
    hidden = {name: secrets.token_hex(16) for name in reachable_specials(description, markers)}
    for token in added:
        token["special"] |= token["content"] in markers
    if hidden:
        rename_tokens(description, hidden)
    return was_random or bool(unmarked or hidden)


def rename_tokens(description: Description, names: dict[str, str]) -> None:
    """Gives tokens new names under their old ids. No merge leads to them any more."""
    model = description["model"]
    for token in description.get("added_tokens") or ():
        token["content"] = names.get(token["content"], token["content"])
    if isinstance(model["vocab"], dict):
        model["vocab"].update({new: model["vocab"].pop(old) for old, new in names.items() if old in model["vocab"]})
    else:
        for entry in (entry for entry in model["vocab"] if entry[0] in names):
            entry[0] = names[entry[0]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        skipped = len(model.get("continuing_subword_prefix") or "")
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [[a, b] for a, b in pairs if names.keys().isdisjoint((a, b, a + b[skipped:]))]


def _vocabulary(description: Description) -> dict[str, int]:
    """The model's tokens and their ids. Unigram lists its pieces with scores, and the other models map them to ids."""
    entries = description["model"]["vocab"]
    return entries if isinstance(entries, dict) else {piece: number for number, (piece, _) in enumerate(entries)}


def plain_tokenizer(tokenizer: "Tokenizer", marker_ids: Collection[int] = ()) -> "Tokenizer":
    """A copy for encoding text as a corpus's is: the same ids every time, and no special token for its spelling."""
    from tokenizers import Tokenizer

    description = json.loads(tokenizer.to_str())
    make_plain(description, list(map(tokenizer.id_to_token, marker_ids)))
    plain = Tokenizer.from_str(json.dumps(description | {"padding": None, "truncation": None}))
    plain.encode_special_tokens = True  # which, despite its name, stops the search for them in the text
    return plain
