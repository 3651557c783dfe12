"""Measuring how fast a run trains, and profiling a few of its updates."""

from __future__ import annotations

import itertools
import logging
import tempfile
import time
from collections.abc import Generator, Iterator

import jax
from upath import UPath

from marin.errors import MarinError
from marin.train.cards import Card, card_named
from marin.train.config import Operation, RunSpec

logger = logging.getLogger(__name__)

WARM_UP_UPDATES = 2  # the first compiles, and the second may still be filling caches and buffers
PROFILED_UPDATES = 3


def timed[T](results: Iterator[T]) -> Generator[tuple[T, float]]:
    """Each result with the seconds that it took. What the caller does in between, such as evaluating, is left out."""
    began = time.perf_counter()
    for result in results:
        yield result, time.perf_counter() - began
        began = time.perf_counter()


def profiled[T](results: Iterator[T], folder: UPath) -> Generator[T]:
    """Pass the results through, and trace the few after the warm-up into `folder`."""
    yield from itertools.islice(results, WARM_UP_UPDATES)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would slow the loop, and bury the kernels
    with tempfile.TemporaryDirectory(prefix="marin-profile-") as local:
        jax.profiler.start_trace(local, create_perfetto_trace=True, profiler_options=options)
        try:
            yield from itertools.islice(results, PROFILED_UPDATES)
        finally:
            try:
                jax.profiler.stop_trace()
                folder.fs.put(f"{local}/", f"{folder.path}/", recursive=True)
            except Exception:
                logger.warning("Could not write the profile. Training goes on.", exc_info=True)
    yield from results


def card_in_use(operation: Operation) -> Card | None:
    """The card that this process computes on, or None on a CPU. One that Marin does not know is taken as planned."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return None
    try:
        return card_named(device.device_kind)
    except MarinError:
        return card_named(operation.card)


def utilisation_of(run: RunSpec, tokens_per_second: float) -> float | None:
    """The model's FLOPs as a share of the cards' dense bfloat16 peak. Recomputation does not count. None on a CPU."""
    card = card_in_use(run.operation)
    return tokens_per_second * run.flops_per_token / (card.peak_flops * jax.device_count()) if card else None
