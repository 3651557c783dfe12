import json
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from upath import UPath

from marin import MarinError
from marin.data import DataSpec, TokenizerInfo, prepare, read_stats, read_tokenizer
from marin.data.stored import documents as documents_format
from marin.data.stored.shards import Shard, list_shards
from marin.data.stored.token_cache import TokenDocuments, read_token_documents
from marin.data.tokens import encoder
from marin.data.tokens.step import check_documents
from tests.data.corpora import build, prose, write_source

ODD = ["an end </s> in <s> the middle <|eos|><|bos|>", "漢字 🙂 e\u0301 \x00\r\n  tabs\t\tand   spaces ", "x"]
TEXTS = ODD + prose(0, 40)


def save_tokenizer(folder, kind, **settings):
    model, trainer, options = {
        "bpe": (models.BPE(), trainers.BpeTrainer, {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}),
        "wordpiece": (models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer, {}),
        "unigram": (models.Unigram(), trainers.UnigramTrainer, {"unk_token": "<unk>"}),
    }[kind]
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False) if kind == "bpe" else pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.ByteLevel() if kind == "bpe" else decoders.Metaspace()
    special = ["<unk>", "<s>", "</s>"]
    tokenizer.train_from_iterator(
        TEXTS, trainer(vocab_size=320, special_tokens=special, show_progress=False, **options)
    )
    tokenizer.enable_truncation(8)  # as some published tokenizers have
    (folder / kind).mkdir()
    tokenizer.save(str(folder / kind / "tokenizer.json"))
    (folder / kind / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder / kind)


def tokenized(folder, **settings):
    sets = {"test": write_source(folder, "test", ["unrelated"])}
    corpus = prepare(
        DataSpec({"a": write_source(folder, "a", TEXTS)}, eval=sets, shard_megabytes=0.02, **settings), vocab_size=300
    )
    resolve = build(folder, corpus.tokens["a"], corpus.tokenizer)
    return resolve(corpus.tokens["a"]), resolve(corpus.tokenizer)


def reference(tokenizer):
    loaded = Tokenizer.from_file(str(tokenizer.path / "tokenizer.json"))
    loaded.encode_special_tokens = True
    return loaded


def engines(result):
    return {shard["engine"] for shard in read_stats(result)["shards"]}


@pytest.mark.parametrize(
    ("kind", "engine"),
    [(None, "gigatoken"), ("bpe", "gigatoken"), ("wordpiece", "tokenizers"), ("unigram", "tokenizers")],
)
def test_documents_get_the_reference_ids_between_one_bos_and_one_eos(tmp_path, kind, engine):
    result, tokenizer = tokenized(tmp_path, tokenizer=kind and save_tokenizer(tmp_path, kind))
    documents, info, expected = read_token_documents(result), read_tokenizer(tokenizer), reference(tokenizer)
    assert engines(result) == {engine}
    for i, text in enumerate(TEXTS[1:], 1):
        assert documents[i].tolist() == [info.bos_id, *expected.encode(text, add_special_tokens=False).ids, info.eos_id]
    assert not {info.bos_id, info.eos_id} & set(documents[0][1:-1].tolist())
    if engine == "gigatoken":
        assert expected.decode(documents[0][1:-1].tolist(), skip_special_tokens=False) == TEXTS[0]
    stats = read_stats(result)
    assert (stats["documents"], stats["tokens"]) == (len(TEXTS), len(documents.tokens))
    assert documents.bytes.tolist() == [len(text.encode()) for text in TEXTS]


def test_a_fast_engine_that_differs_is_not_used(tmp_path, monkeypatch):
    load_fast = encoder._load_fast

    def with_fewer_merges(description, special_tokens):
        description["model"]["merges"] = description["model"]["merges"][:5]
        return load_fast(description, special_tokens)

    monkeypatch.setattr(encoder, "_load_fast", with_fewer_merges)
    monkeypatch.setattr(encoder, "load_encoder", encoder.Encoder)
    result, tokenizer = tokenized(tmp_path)
    assert engines(result) == {"tokenizers"}
    assert read_token_documents(result)[-1][1:-1].tolist() == reference(tokenizer).encode(TEXTS[-1]).ids


@pytest.mark.parametrize("place", [0, 7, 8, 19])
def test_the_engines_are_compared_on_every_batch(tmp_path, monkeypatch, place):
    saved = Path(save_tokenizer(tmp_path, "bpe"), "tokenizer.json").read_text()
    description = json.loads(saved) | {"truncation": None}
    both = encoder.Encoder(json.dumps(description).encode(), TokenizerInfo(320, 1, 2))
    monkeypatch.setattr(documents_format, "BATCH_DOCUMENTS", 1)
    texts = [text.encode() for text in prose(0, 20)]
    (written,) = documents_format.write_documents(UPath(tmp_path), [(text, 0.0) for text in texts])
    shard = Shard(UPath(tmp_path, written["file"]), written["documents"], written["bytes"])
    right, engine = both.encode(shard)
    assert engine == "gigatoken"

    encode = both._fast.encode_batch

    def wrong_on_one(batch, **options):
        return encode([text.upper() for text in batch] if batch[0] == texts[place] else batch, **options)

    monkeypatch.setattr(both._fast, "encode_batch", wrong_on_one)
    again, engine = both.encode(shard)
    assert (engine, again.tokens.tolist()) == ("tokenizers", right.tokens.tolist())


def test_markers_come_from_the_data_file_before_the_tokenizer_config(tmp_path):
    folder = save_tokenizer(tmp_path, "bpe", bos_token={"content": "</s>"}, eos_token="</s>")
    assert read_tokenizer(tokenized(tmp_path, tokenizer=folder)[1]) == TokenizerInfo(320, 2, 2)
    assert read_tokenizer(tokenized(tmp_path, tokenizer=folder, bos_token="<unk>")[1]) == TokenizerInfo(320, 0, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocab_size": 999}, "has 320 tokens. Set it to 320"),
        ({"eos_token": "<stop>"}, "no token '<stop>'"),
        ({"eos_token": "a"}, "turns ordinary text into"),
    ],
)
def test_a_tokenizer_that_is_not_as_stated_is_refused(tmp_path, settings, message):
    with pytest.raises(MarinError, match=message):
        tokenized(tmp_path, tokenizer=save_tokenizer(tmp_path, "bpe"), **settings)


@pytest.mark.parametrize(
    ("tokens", "fault"),
    [([5, 5, 1], "start with BOS"), ([0, 5, 5], "end with EOS"), ([0, 1, 1], "inside"), ([0, 9, 1], "vocabulary")],
)
def test_a_malformed_shard_is_never_committed(tokens, fault):
    documents = TokenDocuments(np.array(tokens), np.array([0, 3]), np.array([4]))
    with pytest.raises(RuntimeError, match=fault):
        check_documents(documents, Shard("shard", 1, 4), TokenizerInfo(9, 0, 1))


def test_adding_a_source_tokenizes_no_other_again(tmp_path):
    folder, sources = save_tokenizer(tmp_path, "bpe"), {"a": write_source(tmp_path, "a", prose(1, 60))}
    for more in ({}, {"b": write_source(tmp_path, "b", prose(2, 60))}):
        corpus = prepare(DataSpec(sources | more, tokenizer=folder), topics=2)
        build(tmp_path, *corpus.cells.values())
    attempts = {
        stage: len(list(tmp_path.glob(f"store/data/a/{stage}/*/*.start.json"))) for stage in ("tokenize", "sort")
    }
    assert attempts == {"tokenize": 1, "sort": 2}


def test_another_reason_for_the_same_removal_tokenizes_nothing_again(tmp_path):
    folder, texts = save_tokenizer(tmp_path, "bpe"), prose(1, 20)
    sets, reasons = {"test": write_source(tmp_path, "test", ["unrelated"])}, []
    source, first = write_source(tmp_path, "a", texts), write_source(tmp_path, "first", [texts[0] + " More."])
    for more in ({}, {"new": write_source(tmp_path, "new", texts[:1])}):
        corpus = prepare(DataSpec({"first": first, **more, "a": source}, eval=sets, tokenizer=folder))
        removed = read_stats(build(tmp_path, corpus.tokens["a"])(corpus.removals["a"]))["removed"]
        reasons += [reason for reason, removals in removed.items() if removals["documents"]]
    assert reasons == ["near_duplicate", "exact_duplicate"]
    assert len(list(tmp_path.glob("store/data/a/tokenize/*/*.start.json"))) == 1


@pytest.mark.slow
def test_levanter_opens_the_caches(tmp_path):
    import marin.overrides.levanter  # noqa: F401

    # isort: split
    from levanter.store.cache import TreeCache

    result, _ = tokenized(tmp_path)
    caches = [TreeCache.load(str(shard.path), {"input_ids": np.zeros(0, np.int32)}) for shard in list_shards(result)]
    rows = [row["input_ids"].tolist() for cache in caches for row in cache.get_batch_sync(range(len(cache)))]
    documents = read_token_documents(result)
    assert rows == [documents[i].tolist() for i in range(len(TEXTS))]
