"""The steps that turn documents into token caches."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marin import Context, ExecutorStep, Input, added
from marin.data.stored.shards import Json, Shard, list_shards, map_shards, write_stats
from marin.data.tokens.tokenizer import TOKENIZER, TokenizerInfo, corrected_for_special_tokens, read_tokenizer

if TYPE_CHECKING:
    from upath import UPath

    from marin.data.stored.token_cache import TokenDocuments


# A source gets a warning if this share of its documents spell special tokens.
FULL_OF_SPELLINGS = 0.1


@dataclass(frozen=True)
class TokenizeConfig:
    documents: Input
    tokenizer: Input
    special_tokens: bool = added(False)


@dataclass(frozen=True)
class TokenizeSetsConfig:
    sets: Mapping[str, Input]
    tokenizer: Input
    special_tokens: tuple[str, ...] = added(())  # the names of the sets that ask for them


@corrected_for_special_tokens(lambda config: [config.tokenizer])
def tokenize_source(config: TokenizeConfig, ctx: Context) -> None:
    tokenizer = (config.tokenizer.path / TOKENIZER, read_tokenizer(config.tokenizer), config.special_tokens)
    tasks = [(shard, *tokenizer) for shard in list_shards(config.documents)]
    shards = [{"part": part, "file": "", **summary} for part, summary in map_shards(ctx, _tokenize_shard, tasks)]
    _warn_of_spellings(shards, "this source", ctx)
    write_stats(ctx.output, shards, tokens=sum(shard["tokens"] for shard in shards))


@corrected_for_special_tokens(lambda config: [config.tokenizer])
def tokenize_sets(config: TokenizeSetsConfig, ctx: Context) -> None:
    tokenizer = (config.tokenizer.path / TOKENIZER, read_tokenizer(config.tokenizer))
    for name, documents in config.sets.items():
        shards = []
        for number, shard in enumerate(list_shards(documents)):
            cache, task = f"shard-{number:06d}", (shard, *tokenizer, name in config.special_tokens)
            shards.append({"file": cache, **_tokenize_shard(task, ctx.output / name / cache)})
        _warn_of_spellings(shards, f"the evaluation set {name}", ctx)
        write_stats(ctx.output / name, shards, tokens=sum(shard["tokens"] for shard in shards))


def _tokenize_shard(task: tuple[Shard, "UPath", TokenizerInfo, bool], folder: "UPath") -> Json:
    from marin.data.stored.token_cache import write_cache
    from marin.data.tokens.encoder import load_encoder

    shard, tokenizer, info, special_tokens = task
    encoder = load_encoder(tokenizer.read_bytes(), info, special_tokens)
    spellings = encoder.spellings()
    documents, engine = encoder.encode(shard, None if special_tokens else spellings)
    check_documents(documents, shard, info, special_tokens)
    write_cache(folder, documents)
    summary = {"documents": shard.documents, "bytes": shard.bytes, "tokens": len(documents.tokens), "engine": engine}
    # A stray mention is not recorded, so that an ordinary shard has the same files in every release.
    if spellings.found.total() > 2 and (share := spellings.affected / spellings.documents) >= FULL_OF_SPELLINGS / 2:
        commonest = spellings.found.most_common(1)[0][0].decode()
        summary["spellings"] = {"documents": round(share * shard.documents), "commonest": commonest}
    return summary


def _warn_of_spellings(shards: list[Json], what: str, ctx: Context) -> None:
    found = [shard["spellings"] for shard in shards if "spellings" in shard]
    share = sum(each["documents"] for each in found) / max(sum(shard["documents"] for shard in shards), 1)
    if share >= FULL_OF_SPELLINGS:
        ctx.warn(
            f"About {share:.0%} of the documents of {what} spell special tokens such as {found[0]['commonest']!r}, as "
            "rendered chat does. They were tokenized as plain text. To make them those tokens, give it "
            "`special_tokens: true`."
        )


def check_documents(
    documents: "TokenDocuments", shard: Shard, info: TokenizerInfo, special_tokens: bool = False
) -> None:
    """The last look before a shard is committed. A fault here is Marin's or a library's, never the user's."""
    import numpy as np

    tokens, offsets = documents.tokens, documents.offsets
    markers = sum(np.count_nonzero(tokens == marker) for marker in {info.bos_id, info.eos_id})
    checks = {
        "the counts differ from the text's": (len(documents), documents.bytes.sum()) == (shard.documents, shard.bytes),
        "a document does not start with BOS": (tokens[offsets[:-1]] == info.bos_id).all(),
        "a document does not end with EOS": (tokens[offsets[1:] - 1] == info.eos_id).all(),
        "BOS or EOS stands inside a document": special_tokens or markers == 2 * len(documents),
        "a token lies outside the vocabulary": tokens.min() >= 0 and tokens.max() < info.vocab_size,
    }
    if faults := [fault for fault, passed in checks.items() if not passed]:
        raise RuntimeError(f"Tokenizing {shard.path} went wrong: {'; '.join(faults)}.")


def tokenize(name: str, documents: Input, tokenizer: Input, *, special_tokens: bool = False) -> ExecutorStep:
    """A step that writes one token cache for each shard of `documents`. `special_tokens` is as in a `Source`."""
    return ExecutorStep(name, tokenize_source, TokenizeConfig(documents, tokenizer, special_tokens), version="1")


def tokenize_evaluation(
    name: str, sets: Mapping[str, Input], tokenizer: Input, special_tokens: Collection[str] = ()
) -> dict[str, Input]:
    """Evaluation sets are small, so one step tokenizes them all. Read each result with `read_token_documents`."""
    config = TokenizeSetsConfig(dict(sets), tokenizer, tuple(sorted(sets.keys() & special_tokens)))
    step = ExecutorStep(name, tokenize_sets, config, version="1")
    return {key: step.output / key for key in sets}
