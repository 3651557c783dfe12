"""The cache under each of Levanter's families."""

import pytest

from marin.generate.requests import Request
from tests.generate.toys import VOCABULARY, gap_to_a_full_pass, random_ids, text_model
from tests.model.levanter.test_levanter_models import FAMILIES, small

pytestmark = pytest.mark.slow

# Mixtral has experts and drops the positions, and OLMo 3's layers differ in their windows. The rest would take minutes.
UNUSUAL = ("mixtral", "olmo3")
CHANGES = {"gpt2": dict(scale_attn_by_inverse_layer_idx=True), "gemma2": dict(attn_logit_softcapping=2.0)}


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in UNUSUAL else pytest.mark.optional) for name in FAMILIES]
)
def test_the_cache_gives_a_full_passs_logits(family):
    model = text_model(small(family, vocab_size=VOCABULARY, context=32, **CHANGES.get(family, {})))
    requests = [Request(random_ids(length), max_tokens=10, top_logprobs=20, end_ids=()) for length in (7, 22)]
    for completion in model.sampler(slots=2).run(requests):
        assert gap_to_a_full_pass(model, completion) < 1e-4
