"""Levanter's families: declaring and counting them, and what they compute."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from upath import UPath

from marin import MarinError
from marin.model import Kernels, LevanterModel, levanter_model
from marin.model.levanter.hf_config import from_hf_config, hf_config
from marin.model.levanter.hf_weights import load_open_weights
from marin.model.network import create_network
from marin.model.optimizers.run_optimizer import parameter_groups
from marin.model.sharding import abstract_mesh, build_mesh
from marin.train import open_model
from tests.model.open_folders import packed_logits, random_tensors, write_model

SMALL = dict(hidden_dim=16, intermediate_dim=24, num_layers=2, num_heads=4, num_kv_heads=2)
FAMILIES = {
    **dict.fromkeys(("apertus", "llama", "mistral", "olmo2", "qwen", "qwen3"), SMALL),
    **dict.fromkeys(("gemma", "gemma2", "gemma3"), SMALL | dict(head_dim=4)),
    "gpt2": dict(hidden_dim=16, num_layers=2, num_heads=4),
    "mixtral": SMALL | dict(n_routed_experts=4),
    "olmo3": SMALL | dict(sliding_window=4, layer_types=["sliding_attention", "full_attention"]),
    "qwen3_moe": SMALL | dict(head_dim=4, moe_intermediate_dim=8, num_experts=4, num_experts_per_tok=2),
}
TOKENS = np.random.default_rng(0).integers(320, size=(4, 16), dtype=np.int32)
SEGMENTS = (np.arange(16) // np.array([[16], [7], [5], [1]])).astype(np.int32)


def small(family, **changes):
    return levanter_model(family, **{"vocab_size": 320, "context": 16, **FAMILIES.get(family, {}), **changes})


def test_counts_follow_the_recipes_conventions():
    llama, matrices = small("llama"), 2 * (2 * 16 * 16 + 2 * 16 * 8 + 3 * 16 * 24)
    assert (llama.width, llama.layers, llama.active_params) == (16, 2, matrices)
    assert llama.total_params == matrices + 5 * 16 + 2 * 320 * 16
    assert llama.flops_per_token_without_head == 6 * matrices + 3 * 4 * (4 * 4 + 3) * 2 * 16
    assert llama.flops_per_token == llama.flops_per_token_without_head + 6 * 16 * 320
    assert small("llama", tie_word_embeddings=True).total_params == llama.total_params - 320 * 16
    assert small("mixtral").active_params == matrices + 2 * (3 * 16 * 24 + 16 * 4), "a second expert, and the router"
    assert small("olmo3").flops_per_token == llama.flops_per_token - 3 * 4 * (4 * 4 + 3) * (16 - 4)


def test_a_default_is_the_same_model_whether_it_is_stated_or_not():
    stated = small("llama", rope={"theta": 10_000}, use_bias=False)
    assert (stated, hash(stated)) == (small("llama"), hash(small("llama")))
    assert dataclasses.replace(stated, context=32) == small("llama", context=32)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("lama", {}, "no model family 'lama'. Choose from apertus, gemma, .* qwen3_moe"),
        ("gpt2_hyena", {}, "across the documents"),
        ("llama", dict(num_layer=2), "Did you mean num_layers"),
        ("llama", dict(num_layers=0), "num_layers is 0"),
        ("llama", dict(num_layers=2.5), "num_layers is 2.5"),
        ("llama", dict(num_kv_heads=3), "not divisible"),
        ("llama", dict(hidden_dim=12), "heads have size 3"),
        ("llama", dict(rope=object()), "Give finite numbers"),
        ("llama", dict(activation_function="swoosh"), "activation_function cannot be 'swoosh'"),
        ("llama", dict(attn_backend="nvte"), "kernels say how"),
        ("llama", dict(max_seq_len=8), "context is 16 tokens, .* at most 8"),
        ("gpt2", dict(resid_pdrop=0.1), "without dropout"),
    ],
)
def test_a_bad_declaration_is_refused(family, changes, message):
    with pytest.raises(MarinError, match=message):
        small(family, **changes)


def test_every_registered_family_is_either_tested_here_or_refused():
    from levanter.models.lm_model import LmConfig

    for family in LmConfig.get_known_choices().keys() - FAMILIES.keys():
        with pytest.raises(MarinError, match="cannot be trained to predict the next token"):
            small(family)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_traces_on_two_domains(family):
    model = small(family)
    with jax.sharding.use_abstract_mesh(abstract_mesh(model, 2, 2)):
        network = jax.eval_shape(lambda: create_network(model, jax.random.key(0), Kernels.for_gpu()))
        losses = jax.eval_shape(lambda network: network.token_losses(TOKENS, SEGMENTS, TOKENS), network)
    assert losses.shape == TOKENS.shape
    assert sum(array.size for array in network.weights.values()) == model.total_params
    held = sum(np.prod(array.sharding.shard_shape(array.shape)) for array in network.weights.values())
    assert held < 0.55 * model.total_params

    decayed = [name for name, group in parameter_groups(network).items() if group != "adam"]
    assert decayed
    assert not [name for name in decayed if any(word in name for word in ("norm", "ln_", "bias", "embed", "alpha"))]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_packed_document_gets_the_logits_that_it_would_alone(tmp_path, kind):
    model = open_model("open", write_model(tmp_path, kind)).model
    with jax.set_mesh(build_mesh(model)):
        network = load_open_weights(model, Kernels(), UPath(tmp_path))
        logits = jax.jit(lambda network: network.logits(TOKENS, SEGMENTS))(network)
    np.testing.assert_allclose(logits, packed_logits(kind, random_tensors(kind), TOKENS, SEGMENTS), atol=2e-4)


def test_a_config_for_transformers_reads_back_as_the_same_model_or_is_refused():
    for family in FAMILIES.keys() - {"gemma3"}:
        read_back = LevanterModel(**from_hf_config(hf_config(small(family))), context=16)
        assert read_back.counts == small(family).counts
    with pytest.raises(MarinError, match="cannot have this model's use_bias"):
        hf_config(small("llama", use_bias=True))  # Levanter's norms then have one too


def measured_by(script, *arguments, python=sys.executable, **variables):
    command = [python, Path(__file__).with_name(script), *arguments]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])} | variables
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name == "llama" else pytest.mark.optional) for name in FAMILIES]
)
def test_four_devices_and_the_gpus_kernels_give_one_devices_gradients(family):
    measured = measured_by("levanter_on_four_devices.py", family, json.dumps(FAMILIES[family]))
    assert measured["gradients"] < 1e-5
    assert measured["leak"] < 1e-5


@pytest.mark.optional
def test_every_loadable_family_gives_the_logits_of_transformers(tmp_path):
    """MARIN_TEST_TORCH_PYTHON may name another interpreter that has torch and transformers."""
    python = os.environ.get("MARIN_TEST_TORCH_PYTHON", sys.executable)
    np.save(tmp_path / "tokens.npy", TOKENS)
    errors = {}
    for kind in measured_by("with_transformers.py", tmp_path, python=python):
        model = open_model("open", tmp_path / kind).at_context(16)
        with jax.set_mesh(build_mesh(model)):
            network = load_open_weights(model, Kernels(), UPath(tmp_path / kind))
            logits = jax.jit(lambda network: network.logits(TOKENS, 0 * TOKENS))(network)
        errors[kind] = float(np.abs(logits - np.load(tmp_path / kind / "logits.npy")).max())
        (tmp_path / kind / "config.json").write_text(json.dumps(hf_config(model)))
    print(errors)
    assert max(errors.values()) < 1e-3, errors

    rewritten = measured_by("with_transformers.py", tmp_path, "again", python=python)
    assert max(rewritten.values()) < 1e-5, rewritten
