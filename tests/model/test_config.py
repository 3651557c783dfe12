import dataclasses
import subprocess
import sys

import draccus
import pytest

from marin.errors import MarinError
from marin.model import AdamW, Kernels, ModelConfig, Optimizer, OptimizerConfig, recipe_optimizer, recipe_shape
from marin.model.kernels import block_pieces
from marin.model.optimizers.optimizer_config import sized_optimizer

RUN = dict(tokens=10**9, batch_tokens=4096, width=768)


@pytest.mark.parametrize(
    ("width", "layout", "active", "total"),
    [
        (768, (8, 6, 1, 1), 60_555_264, 1_591_848_448),
        (1024, (12, 8, 2, 1), 162_004_992, 3_980_116_480),
        (1536, (16, 12, 3, 1), 481_296_384, 11_534_398_464),
        (2048, (22, 16, 4, 2), 1_170_735_104, 27_742_902_528),
        (6144, (48, 48, 12, 6), 22_762_487_808, 535_477_106_688),
    ],
)
def test_the_published_shapes(width, layout, active, total):
    shape = recipe_shape(width)
    assert (shape.layers, shape.heads, shape.local_kv_heads, shape.global_kv_heads) == layout
    assert (shape.active_params, shape.total_params) == (active, total)

    layers, heads, local, global_ = layout
    g = layers // 4
    body = 2 * (active - 256 * g * width * (local - global_)) + (4 * width + 3 * heads) * (2048 * (layers + g))
    assert shape.flops_per_token_without_head == 3 * body
    assert shape.flops_per_token == 3 * (body + 2 * width * 128_256)


def test_the_hero_costs_the_announced_flops():
    assert recipe_shape(6144).flops_per_token * 18.005e12 == pytest.approx(2.7e24, rel=2e-3)


def test_a_dense_model_has_the_active_parameters_and_flops_of_its_mixture():
    toys = [recipe_shape(width, head_size=4, experts=4, experts_per_token=2) for width in range(16, 128, 4)]
    for mixture in [*toys, *map(recipe_shape, range(128, 8192, 128))]:
        dense = dataclasses.replace(mixture, dense=True)
        assert dense.active_params == pytest.approx(mixture.active_params, rel=0.01)
        assert dense.flops_per_token_without_head == pytest.approx(mixture.flops_per_token_without_head, rel=0.01)
        assert dense.total_params < mixture.total_params
    assert recipe_shape(6144, dense=True).active_params == recipe_shape(6144).active_params


def test_every_width_has_a_shape_and_wider_is_never_shallower():
    depths = [recipe_shape(width).layers for width in range(128, 16_384, 128)]
    assert depths == sorted(depths)


def test_derived_fields_follow_overrides():
    shape = recipe_shape(128, head_size=8, context=64)
    assert (shape.heads, shape.local_kv_heads, shape.global_kv_heads, shape.window) == (16, 4, 2, 32)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"layers": 0}, "layers is 0"),
        ({"layers": 2.5}, "whole number"),
        ({"head_size": 0}, "head_size is 0"),
        ({"head_size": 6}, "multiple of 4"),
        ({"head_size": 100}, "not a multiple of head_size"),
        ({"local_kv_heads": 4}, "divide heads"),
        ({"global_kv_heads": 2}, "divide local_kv_heads"),
        ({"experts": 8}, "less than experts"),
        ({"z_loss": float("nan")}, "z_loss is nan"),
        ({"dense": "yes"}, "True or False"),
        ({"depth": 3}, "no field depth"),
    ],
)
def test_a_bad_shape_names_its_field(overrides, message):
    with pytest.raises(MarinError, match=message):
        recipe_shape(768, **overrides)


@pytest.mark.parametrize(
    ("width", "sequences", "tokens", "lr"),
    [
        (768, 1024, 47.9e9, 0.0158),
        (1024, 2048, 128.1e9, 0.0144),
        (1536, 6144, 380.7e9, 0.0149),
        (2048, 11_264, 926.1e9, 0.0134),
        (6144, 11_264, 18.005e12, 0.00329),
    ],
)
def test_the_published_learning_rates(width, sequences, tokens, lr):
    optimizer = recipe_optimizer(tokens, sequences * 4096, width)
    assert float(f"{optimizer.lr:.3g}") == lr
    assert optimizer.adam_lr == pytest.approx(optimizer.lr * 3 / 13, rel=1e-5)
    assert all(value == float(f"{value:.6g}") for value in dataclasses.astuple(optimizer))


def test_a_designs_optimizer_follows_the_run_and_lr_scale_to_six_digits():
    class Narrowing(AdamW):
        def for_run(self, *, tokens, batch_tokens, width):
            return dataclasses.replace(self, lr=self.lr / width, eps=1 / (3 * tokens))

    sized = sized_optimizer(Narrowing(lr=1.0), **RUN, lr_scale=2, overrides={"warmup": 0.1})
    assert sized == Narrowing(lr=0.00260417, eps=3.33333e-10, warmup=0.1)
    recipe, doubled = recipe_optimizer(**RUN), sized_optimizer(None, **RUN, lr_scale=2)
    assert (doubled.lr, doubled.adam_lr) == pytest.approx((2 * recipe.lr, 2 * recipe.adam_lr), rel=1e-5)


def test_the_optimizer_rules_have_bounds():
    tiny = recipe_optimizer(1e3, 1024, 1)
    assert (tiny.lr, tiny.adam_lr, tiny.beta2) == (0.05, 0.05, 0.9999)
    assert recipe_optimizer(1e12, 1e8, 768).beta2 == 0.95
    usual = recipe_optimizer(131_072e4, 131_072, 768)
    assert (usual.beta2, usual.eps) == (0.999, 9.676e-16)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: OptimizerConfig(lr=0, adam_lr=0.1), "lr is 0"),
        (lambda: OptimizerConfig(lr=0.1, adam_lr=0.1, beta2=1), "beta2 is 1"),
        (lambda: recipe_optimizer(0, 1024, 768), "tokens above 0"),
        (lambda: recipe_optimizer(1e9, 1024, 768, rate=1), "no field rate"),
        (lambda: AdamW(lr="3e-4"), "lr is '3e-4'"),
        (lambda: AdamW(lr=0.1, weight_decay=-1), "weight_decay is -1"),
        (lambda: Optimizer(lr=0.1), "no method build"),
        (lambda: sized_optimizer(AdamW, **RUN), "an instance of"),
        (lambda: sized_optimizer(AdamW(lr=0.1), **RUN, overrides={"momentum": 0.5}), "AdamW has no field momentum"),
        (lambda: Kernels(attention="flash"), "Choose from plain"),
        (lambda: Kernels(capacity_factor=0.5), "1 or more"),
    ],
)
def test_bad_settings_name_their_field(build, message):
    with pytest.raises(MarinError, match=message):
        build()


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (ModelConfig, recipe_shape(768)),
        (OptimizerConfig, recipe_optimizer(1e9, 4096, 768, max_grad_norm=None)),
        (Kernels, Kernels.for_gpu()),
    ],
)
def test_configs_survive_draccus(kind, config):
    assert draccus.decode(kind, draccus.encode(config)) == config


@pytest.mark.parametrize(("sequences", "context", "pieces"), [(16, 4096, 4), (7, 4096, 7), (6, 64, 1), (2, 10**5, 2)])
def test_recomputed_blocks_take_equal_pieces_of_whole_sequences(sequences, context, pieces):
    assert block_pieces(Kernels(recompute=True), sequences, context) == pieces


def test_planning_imports_no_heavy_library():
    code = "import sys, marin.model; sys.exit(bool({'jax', 'numpy', 'levanter'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
