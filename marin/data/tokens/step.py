"""The steps that turn documents into token caches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marin import Context, ExecutorStep, Input
from marin.data.stored.shards import Json, Shard, list_shards, map_shards, write_stats
from marin.data.tokens.tokenizer import TOKENIZER, TokenizerInfo, read_tokenizer

if TYPE_CHECKING:
    from upath import UPath

    from marin.data.stored.token_cache import TokenDocuments


@dataclass(frozen=True)
class TokenizeConfig:
    documents: Input
    tokenizer: Input


@dataclass(frozen=True)
class TokenizeSetsConfig:
    sets: Mapping[str, Input]
    tokenizer: Input


def tokenize_source(config: TokenizeConfig, ctx: Context) -> None:
    tokenizer = (config.tokenizer.path / TOKENIZER, read_tokenizer(config.tokenizer))
    tasks = [(shard, *tokenizer) for shard in list_shards(config.documents)]
    shards = [{"part": part, "file": "", **summary} for part, summary in map_shards(ctx, _tokenize_shard, tasks)]
    write_stats(ctx.output, shards, tokens=sum(shard["tokens"] for shard in shards))


def tokenize_sets(config: TokenizeSetsConfig, ctx: Context) -> None:
    tokenizer = (config.tokenizer.path / TOKENIZER, read_tokenizer(config.tokenizer))
    for name, documents in config.sets.items():
        shards = []
        for number, shard in enumerate(list_shards(documents)):
            cache = f"shard-{number:06d}"
            shards.append({"file": cache, **_tokenize_shard((shard, *tokenizer), ctx.output / name / cache)})
        write_stats(ctx.output / name, shards, tokens=sum(shard["tokens"] for shard in shards))


def _tokenize_shard(task: tuple[Shard, "UPath", TokenizerInfo], folder: "UPath") -> Json:
    from marin.data.stored.token_cache import write_cache
    from marin.data.tokens.encoder import load_encoder

    shard, description, info = task
    documents, engine = load_encoder(description.read_bytes(), info).encode(shard)
    check_documents(documents, shard, info)
    write_cache(folder, documents)
    return {"documents": shard.documents, "bytes": shard.bytes, "tokens": len(documents.tokens), "engine": engine}


def check_documents(documents: "TokenDocuments", shard: Shard, info: TokenizerInfo) -> None:
    """The last look before a shard is committed. A fault here is Marin's or a library's, never the user's."""
    tokens, offsets = documents.tokens, documents.offsets
    markers = sum(int((tokens == marker).sum()) for marker in {info.bos_id, info.eos_id})
    checks = {
        "the counts differ from the text's": (len(documents), documents.bytes.sum()) == (shard.documents, shard.bytes),
        "a document does not start with BOS": (tokens[offsets[:-1]] == info.bos_id).all(),
        "a document does not end with EOS": (tokens[offsets[1:] - 1] == info.eos_id).all(),
        "BOS or EOS stands inside a document": markers == 2 * len(documents),
        "a token lies outside the vocabulary": tokens.min() >= 0 and tokens.max() < info.vocab_size,
    }
    if faults := [fault for fault, passed in checks.items() if not passed]:
        raise RuntimeError(f"Tokenizing {shard.path} went wrong: {'; '.join(faults)}.")


def tokenize(name: str, documents: Input, tokenizer: Input) -> ExecutorStep:
    """A step that writes one token cache for each shard of `documents`."""
    return ExecutorStep(name, tokenize_source, TokenizeConfig(documents, tokenizer), version="1")


def tokenize_evaluation(name: str, sets: Mapping[str, Input], tokenizer: Input) -> dict[str, Input]:
    """Evaluation sets are small, so one step tokenizes them all. Each is for `read_token_documents`."""
    step = ExecutorStep(name, tokenize_sets, TokenizeSetsConfig(dict(sets), tokenizer), version="1")
    return {key: step.output / key for key in sets}
