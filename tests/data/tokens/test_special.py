"""Special tokens' spellings and random settings, under each kind of tokenizer."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from marin import run_steps
from marin.data import DataSpec, TokenizerInfo, prepare
from marin.data.stored.token_cache import read_token_documents
from marin.data.tokens.encoder import Encoder
from marin.data.tokens.special import plain_tokenizer
from marin.data.tokens.tokenizer import existing_tokenizer
from tests.data.corpora import build, prose, write_source

SPECIAL = ["<unk>", "<s>", "</s>", "<pad>"]
PIECES = [*"</>abcdefghijklmnopqrstuvwxyz.", "pad"]
TEXT = "<s> a <pad> b<pad> <PAD> </s> <unk> <think>"


def numbered(tokens):
    return {token: number for number, token in enumerate(dict.fromkeys(tokens))}


def make(kind, marked=SPECIAL, **settings):
    """Each of these has the special tokens in its vocabulary, where its model can reach them."""
    if kind in ("bpe", "whole_words"):
        merges = [("p", "a"), ("pa", "d"), ("<", "pad"), ("<pad", ">"), ("<pad>", "a"), ("<", "s"), ("<s", ">")]
        tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        model = models.BPE(numbered(tokens), merges, ignore_merges=kind == "whole_words", **settings)
    elif kind == "unigram":
        model = models.Unigram([(token, 0.0) for token in SPECIAL] + [(piece, -5.0) for piece in PIECES], unk_id=0)
    elif kind == "wordpiece":
        model = models.WordPiece(numbered([*SPECIAL, *PIECES, *(f"##{p}" for p in PIECES)]), unk_token="<unk>")
    else:
        model = models.WordLevel(numbered([*SPECIAL, *PIECES]), unk_token="<unk>")
    tokenizer = Tokenizer(model)
    if kind == "bpe":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([*marked, "<extra>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer


def saved(folder, tokenizer, **settings):
    (folder / "mine").mkdir(exist_ok=True)
    tokenizer.save(str(folder / "mine/tokenizer.json"))
    (folder / "mine/tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | settings))
    return str(folder / "mine")


def tokenized(folder, location, texts, **settings):
    sets = {"test": write_source(folder, "test", ["unrelated"])}
    source = write_source(folder, "a", texts, curate=False, **settings)
    tokens = prepare(DataSpec({"a": source}, eval=sets, tokenizer=location)).tokens["a"]
    documents = read_token_documents(build(folder, tokens)(tokens))
    return [documents[row].tolist() for row in range(len(documents))]


@pytest.mark.parametrize("kind", ["bpe", "whole_words", "unigram", "wordpiece", "wordlevel"])
def test_no_spelling_becomes_a_special_token_in_a_corpus_a_task_or_a_prompt(tmp_path, kind):
    tokenizer = make(kind)
    ((bos, *ids, eos),) = tokenized(tmp_path, saved(tmp_path, tokenizer), [TEXT])
    assert (bos, eos, ids[-1]) == (1, 2, tokenizer.token_to_id("<think>"))
    if kind == "wordlevel":
        assert ids[:-1] == [0, tokenizer.token_to_id("a"), 0, 0, 0, 0, 0]
    else:
        assert min(ids) >= len(SPECIAL)
        spelt = "".join(tokenizer.id_to_token(number).removeprefix("##") for number in ids)
        assert spelt.replace("Ġ", "").lower() == TEXT.replace(" ", "").lower()
    encoder = Encoder(tokenizer.to_str().encode(), TokenizerInfo(tokenizer.get_vocab_size(), 1, 2))
    assert encoder.encode_texts([TEXT])[0].tolist() == [1, *ids]
    assert plain_tokenizer(tokenizer, (1, 2)).encode(TEXT).ids == ids


def test_tokens_that_only_the_settings_call_special_are_special(tmp_path):
    tokenizer = make("unigram", marked=[])
    location = saved(tmp_path, tokenizer, pad_token={"content": "<pad>"}, additional_special_tokens=["<think>", "a"])
    ((_, *ids, _),) = tokenized(tmp_path, location, [TEXT])
    assert "".join(map(tokenizer.id_to_token, ids)) == TEXT.replace(" ", "").lower()
    assert len(SPECIAL) <= min(ids) <= max(ids) < tokenizer.token_to_id("<extra>")


def test_dropout_is_switched_off_even_in_a_stored_tokenizer(tmp_path):
    text, random = "padded pads " * 50, make("bpe", dropout=0.5)
    expected = make("bpe").encode(text).ids
    assert tokenized(tmp_path, saved(tmp_path, random), [text]) == [[1, *expected, 2]]
    (stored,) = tmp_path.glob("store/data/corpus/tokenizer/*/*/tokenizer.json")
    assert Tokenizer.from_file(str(stored)).model.dropout is None
    encoder = Encoder(random.to_str().encode(), TokenizerInfo(random.get_vocab_size(), 1, 2))
    assert encoder.encode_texts([text])[0][1:].tolist() == plain_tokenizer(random).encode(text).ids == expected


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_source_may_ask_for_special_tokens_and_gets_no_second_marker(tmp_path, kind, capsys):
    tokenizer = make(kind)
    a, extra = map(tokenizer.token_to_id, ("a", "<extra>"))
    texts = ["<s>a<extra></s>a<pad></s>", "a<s>", "</s>"]
    found = tokenized(tmp_path, saved(tmp_path, tokenizer), texts, special_tokens=True)
    assert found == [[1, a, extra, 2, a, 3, 2], [1, a, 1, 2], [1, 2]]
    assert "spell special tokens" not in str(capsys.readouterr())


def test_a_held_out_part_is_tokenized_and_scored_as_its_source_is(tmp_path):
    chats = write_source(tmp_path, "chat", [f"<extra>{text}" for text in prose(0, 30)], special_tokens=True)
    tokenizer = make("bpe")
    sources = {"chat": chats, "web": write_source(tmp_path, "web", prose(1, 30))}
    corpus = prepare(DataSpec(sources, tokenizer=saved(tmp_path, tokenizer)))
    held_out = read_token_documents(build(tmp_path, corpus.eval["chat"])(corpus.eval["chat"]))
    assert held_out[0][1] == tokenizer.token_to_id("<extra>")
    assert {name: given.special_tokens for name, given in corpus.all_eval.items()} == {"chat": True, "web": False}


@pytest.mark.parametrize(("chats", "warns"), [(1, False), (20, True)])
def test_a_source_that_is_full_of_spellings_gets_a_warning(tmp_path, capsys, chats, warns):
    texts = [f"<extra>user {text}</s><extra>" if n < chats else text for n, text in enumerate(prose(0, 40))]
    tokenized(tmp_path, saved(tmp_path, make("bpe")), texts)
    warning = "About 50% of the documents of this source spell special tokens such as '<extra>'"
    printed = "".join(capsys.readouterr())
    assert (warning in printed, "special_tokens: true" in printed) == (warns, warns)


@pytest.mark.parametrize("reaches", [False, True])
def test_a_stored_tokenizer_is_doubted_only_if_it_could_reach_a_special_token(tmp_path, monkeypatch, capsys, reaches):
    plain = Tokenizer(models.BPE(numbered([*SPECIAL, *PIECES]), []))
    plain.add_special_tokens(SPECIAL)
    step = existing_tokenizer("tokenizer", saved(tmp_path, make("unigram") if reaches else plain))
    with monkeypatch.context() as earlier:
        earlier.setattr(step.fn, "__corrections__", ())
        run_steps([step], prefix=tmp_path / "store", backend="inline")
    run_steps([step], prefix=tmp_path / "store", backend="inline")
    assert ("read text as special tokens" in "".join(capsys.readouterr())) == reaches
