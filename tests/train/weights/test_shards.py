"""From a checkpoint's chunks to safetensors, read back with the `safetensors` library."""

import json
import tracemalloc
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file
from upath import UPath

from marin import ExecutorStep, Input, run_steps, source
from marin.executor.store.storage import to_path
from marin.train.weights import shards as export_shards
from marin.train.weights.folder import write_weights
from marin.train.weights.layout import own_tensors
from marin.train.weights.shards import into_shards, write_shard
from marin.train.weights.stored import StoredWeights, model_arrays
from tests.train.weights.arrays import halves, write_checkpoint

SHAPES = {
    "embedding": (11, 6),
    "bias": (3, 5),
    "blocks/gain": (3, 7),
    "blocks/query": (3, 6, 4),
    "blocks/up": (3, 5, 4, 6),
}


def random_arrays(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return {path: rng.standard_normal(shape, np.float32) for path, shape in shapes.items()}


@pytest.fixture
def arrays():
    return random_arrays({f"model/{path}": shape for path, shape in SHAPES.items()} | {"opt_state/mu": (4, 4)})


def written(folder, tensors, shard_bytes):
    found = {}
    for name, shard in into_shards(tensors, shard_bytes).items():
        write_shard(([StoredWeights(UPath(folder))], name, shard), UPath(folder))
        found |= load_file(folder / name)
    return found


def expected(arrays):
    tensors = {"embedding": arrays["model/embedding"], "bias": arrays["model/bias"]}
    for layer in range(3):
        tensors |= {f"blocks.{layer}.{name}": arrays[f"model/blocks/{name}"][layer] for name in ("gain", "query")}
        tensors |= {f"blocks.{layer}.up.{index}": each for index, each in enumerate(arrays["model/blocks/up"][layer])}
    return tensors


@pytest.mark.parametrize("seed", range(4))
def test_every_number_arrives_whatever_the_chunks_and_the_shards(tmp_path, arrays, seed):
    rng = np.random.default_rng(seed)
    write_checkpoint(UPath(tmp_path), arrays, lambda shape: [min(side, 2 + seed) for side in shape])
    tensors = own_tensors(model_arrays(UPath(tmp_path)), "float32")
    np.testing.assert_equal(written(tmp_path, tensors, rng.integers(50, 900)), expected(arrays))


def test_bfloat16_rounds_the_matrices_and_keeps_the_gains_and_the_balancing_bias(tmp_path, arrays):
    write_checkpoint(UPath(tmp_path), arrays, halves)
    found = written(tmp_path, own_tensors(model_arrays(UPath(tmp_path)), "bfloat16"), 1e6)
    for name, values in expected(arrays).items():
        wanted = values if name.endswith(("gain", "bias")) else values.astype(ml_dtypes.bfloat16)
        assert (found[name].dtype, found[name].tobytes()) == (wanted.dtype, wanted.tobytes()), name


def test_a_stack_of_the_heros_experts_is_cut_to_fit_its_shards():
    tensors = own_tensors({"model/blocks/up": ((48, 384, 3072, 3072), "float32")}, "float32")
    shards = into_shards(tensors, 5e9)
    assert next(iter(shards)) == "model-00001-of-00140.safetensors"
    assert max(sum(tensor.bytes for tensor in shard) for shard in shards.values()) <= 5e9
    # A chunk holds a few experts of all layers, so a shard of few experts reads few chunks.
    assert max(len({tensor.slices[0].fixed[1] for tensor in shard}) for shard in shards.values()) <= 4


def test_a_mean_holds_one_file_whatever_the_models_number_size_and_chunks(tmp_path):
    models, sources = [random_arrays({"model/blocks/up": (4, 8, 128, 128)}, seed) for seed in range(6)], []
    for number, arrays in enumerate(models):
        (folder := UPath(tmp_path / str(number))).mkdir()
        write_checkpoint(folder, arrays, lambda shape, number=number: [1 + number % 3, 1, 100, 128])
        sources.append(StoredWeights(folder, share=1 / 6))
    shards, file_bytes = into_shards(own_tensors(model_arrays(folder), "float32"), 2**18), 2**18
    tracemalloc.start()
    for name, shard in shards.items():
        write_shard((sources, name, shard), UPath(tmp_path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(shards) == 8
    assert 2 * file_bytes < peak < 5 * file_bytes
    mean = np.mean([arrays["model/blocks/up"] for arrays in models], axis=0, dtype=np.float64)
    for name, values in (pair for file in shards for pair in load_file(tmp_path / file).items()):
        np.testing.assert_allclose(values, mean[tuple(map(int, name.split(".")[1::2]))], rtol=1e-7, atol=1e-12)


@dataclass(frozen=True)
class Weights:
    checkpoint: Input


def write(config, ctx):
    folder = config.checkpoint.path
    write_weights([StoredWeights(folder)], own_tensors(model_arrays(folder), "float32"), 600, ctx)


@pytest.mark.parametrize("place", ["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def test_a_retry_writes_only_the_missing_shards_and_leaves_one_plain_folder(
    tmp_path, arrays, monkeypatch, request, place
):
    root = to_path(request.getfixturevalue("gcs_prefix") if place == "bucket" else str(tmp_path))
    write_checkpoint(root / "checkpoint", arrays, halves)
    calls = []

    def third_fails(task, folder):
        calls.append(task[1])
        if len(calls) == 3:
            raise OSError("the disk is full")
        write_shard(task, folder)

    monkeypatch.setattr(export_shards, "write_shard", third_fails)
    step = ExecutorStep("weights", write, Weights(source(root / "checkpoint")))
    run_steps([step], prefix=str(root / "store"), backend="inline", check=False)
    with monkeypatch.context() as patch:
        patch.setattr("marin.Context.prune", lambda ctx, name: 1 / 0)  # it stops once the shards are copied
        run_steps([step], prefix=str(root / "store"), backend="inline", check=False)
    result = run_steps([step], prefix=str(root / "store"), backend="inline")[step]

    index = json.loads((result.path / "model.safetensors.index.json").read_text())
    names = sorted(set(index["weight_map"].values()))
    assert len(names) > 3
    assert calls == [*names[:3], *names[2:]]
    assert not result.parts
    stored = [name for name in root.fs.find((root / "store").path) if name.endswith(".safetensors")]
    assert sorted(stored) == [(result.path / name).path for name in names]
    found = {}
    for name in names:
        (tmp_path / name).write_bytes((result.path / name).read_bytes())
        found |= (shard := load_file(tmp_path / name))
        assert {index["weight_map"][tensor] for tensor in shard} == {name}
    np.testing.assert_equal(found, expected(arrays))
    assert index["metadata"]["total_size"] == sum(values.nbytes for values in found.values())


LLAMA = dict(hidden_dim=8, intermediate_dim=12, num_layers=2, num_heads=2, num_kv_heads=1)
FAMILIES = {
    "llama": LLAMA,
    "gpt2": dict(hidden_dim=8, num_layers=2, num_heads=2),
    "mixtral": LLAMA | dict(n_routed_experts=3),
    "qwen3_moe": LLAMA | dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_dim=6),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_levanter_model_gets_the_tensors_of_levanters_own_conversion(tmp_path, family):
    from marin.evaluate.exports.hf_layout import hf_layout
    from marin.model import levanter_model
    from marin.model.levanter.families import weights_of, with_weights
    from marin.model.levanter.network import skeleton_of

    # isort: split
    import jax.numpy as jnp
    from haliax.state_dict import to_torch_compatible_state_dict

    model = levanter_model(family, vocab_size=10, context=4, **FAMILIES[family])
    weights = random_arrays({name: blank.shape for name, blank in weights_of(skeleton_of(model)).items()})
    paths = {"model/weights/" + name.replace(".", "/"): values for name, values in weights.items()}
    write_checkpoint(UPath(tmp_path), paths, halves)
    whole = with_weights(skeleton_of(model), {name: jnp.asarray(values) for name, values in weights.items()})
    wanted = to_torch_compatible_state_dict(whole, prefix="transformer" if family == "gpt2" else None)
    np.testing.assert_equal(written(tmp_path, hf_layout(model, "float32"), 2000), wanted)
