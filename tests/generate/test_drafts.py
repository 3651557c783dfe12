"""How a completion's text grows, and where it ends."""

import pytest
from tokenizers import Tokenizer, decoders, models

from marin.generate.drafts import Draft
from marin.generate.requests import Completion, Request
from tests.generate.toys import BOS, EOS, byte_tokenizer

BYTES = byte_tokenizer()


def written(text, *, tokenizer=BYTES, prompt=(BOS,), **settings):
    """The text after each token, and why it finished. The model would write `text`, and then end."""
    completion, texts = Completion(Request(prompt, **settings)), []
    draft = Draft(completion, list(prompt), tokenizer, {EOS})
    for token in [*(tokenizer.encode(text).ids if isinstance(text, str) else text), EOS]:
        if not completion.finish:
            draft.add(token)
            texts.append(completion.text)
    return texts, completion.finish


def test_a_character_appears_only_when_whole_and_the_documents_end_stops_the_text():
    assert written("é漢") == (["", "é", "é", "é", "é漢", "é漢"], "end")
    assert written("é漢", max_tokens=4) == (["", "é", "é", "é"], "length")


@pytest.mark.parametrize(
    ("text", "settings", "texts", "finish"),
    [
        ("a\n\nb", dict(stop=["\n\n"]), ["a", "a", "a"], "stop"),
        ("a\nb", dict(stop=["\n\n"]), ["a", "a", "a\nb", "a\nb"], "end"),
        ("a\n", dict(stop=["\n\n"]), ["a", "a", "a\n"], "end"),
        ("a\nb", dict(stop=["\n\n"], max_tokens=2), ["a", "a\n"], "length"),
        ("aaab", dict(stop=["aab"]), ["", "", "a", "a"], "stop"),
        ("abc", dict(stop=["bc", "abc"], max_tokens=3), ["", "", ""], "stop"),
    ],
)
def test_nothing_is_shown_that_a_stop_string_could_take_back(text, settings, texts, finish):
    assert written(text, **settings) == (texts, finish)


def test_the_space_before_a_first_word_is_kept_and_a_stop_string_may_end_inside_a_token():
    words = Tokenizer(models.WordLevel({"<s>": BOS, "</s>": EOS, "▁the": 2, "▁hero": 3}))
    words.decoder = decoders.Metaspace()
    assert written([3, 2], tokenizer=words, prompt=(BOS, 2))[0][-1] == " hero the"
    assert written([3, 2], tokenizer=words, prompt=(BOS, 2), stop=["o t"]) == ([" her", " her"], "stop")
