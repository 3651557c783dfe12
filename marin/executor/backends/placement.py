"""Placing a gang, all or nothing: one Ray placement group for each NVLink domain."""

from __future__ import annotations

import random
import time
from collections.abc import Callable

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from marin.executor.backends import capacity
from marin.executor.backends.ray_setup import can_grow
from marin.executor.step import Resources

_HOLD_SECONDS = 4.0
_HOLD_SECONDS_WHILE_GROWING = 120.0  # an autoscaler only sees the demand of groups that are still waiting


def place(needs: Resources, keep_waiting: Callable[[str], bool]) -> list[PlacementGroup]:
    """The groups in the order of their ranks, or none if `keep_waiting(for_what)` has said no.

    Ray places each group atomically, but not several. So a gang that has only some lets go of them all after a while,
    and the while is random, so that two gangs do not let go and grab again in step.
    """
    while True:
        groups = _request(needs)
        hold = (_HOLD_SECONDS_WHILE_GROWING if can_grow() else _HOLD_SECONDS) * random.uniform(0.5, 1.5)
        deadline = time.monotonic() + hold if len(groups) > 1 else float("inf")
        while time.monotonic() < deadline:
            if all(group.wait(timeout_seconds=1) for group in groups):
                return groups
            lack = capacity.shortfall(needs, ray.nodes())
            if not keep_waiting(f"more nodes: it {lack}" if lack else f"{capacity.describe(needs)} to be free"):
                release(groups)
                return []
        release(groups)
        time.sleep(random.uniform(0.2, 1.0))


def _request(needs: Resources) -> list[PlacementGroup]:
    by_domain = (needs.nodes_per_domain or 1) > 1
    size = needs.nodes_per_domain if by_domain and needs.nodes_per_domain else needs.nodes
    topology = {"ray.io/node-id": "STRICT_SPREAD"} | ({capacity.DOMAIN_LABEL: "STRICT_PACK"} if by_domain else {})
    selectors = [{capacity.ACCELERATOR_LABEL: needs.accelerator}] * size if needs.accelerator else None
    bundles = [capacity.bundle(needs) or {"CPU": 0.01}] * size  # Ray refuses an empty bundle
    return [
        placement_group(bundles, topology_strategy=topology, bundle_label_selector=selectors)
        for _ in range(needs.nodes // size)
    ]


def release(groups: list[PlacementGroup]) -> None:
    for group in groups:
        remove_placement_group(group)
