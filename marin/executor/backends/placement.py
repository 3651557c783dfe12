"""Placing a gang, all or nothing: one Ray placement group for each NVLink domain."""

from __future__ import annotations

import math
import random
import time
from collections import Counter
from collections.abc import Callable

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from marin.executor.backends import capacity
from marin.executor.backends.ray_setup import can_grow
from marin.executor.step import Resources

_HOLD_SECONDS = 4.0
_HOLD_SECONDS_WHILE_GROWING = 120.0  # an autoscaler only sees the demand of groups that are still waiting
# For how long a gang waits for a busy spare, in place of a node that has failed it once, or more than once.
_SPARE_SECONDS, _SPARE_SECONDS_AFTER_REPEATS = 10.0, 120.0
_NODE_LABEL = "ray.io/node-id"


def place(needs: Resources, suspects: Counter[str], keep_waiting: Callable[[str], bool]) -> list[PlacementGroup]:
    """Reserve a gang's nodes. Returns the placement groups in order of rank, or none if `keep_waiting` has said no.

    Ray places each group atomically, but not several together. So a gang that has only some of its groups releases them
    after a random time, which keeps two gangs from releasing and grabbing in step.
    """
    began = time.monotonic()
    while True:
        # Avoid a suspect node only for a limited time, since a spare that another gang holds may not come free for
        # weeks.
        until = {
            node: began + (_SPARE_SECONDS if suspects[node] == 1 else _SPARE_SECONDS_AFTER_REPEATS) for node in suspects
        }
        avoided = _replaceable(needs, [node for node, _ in suspects.most_common() if time.monotonic() < until[node]])
        groups = _request(needs, avoided)
        hold = (_HOLD_SECONDS_WHILE_GROWING if can_grow() else _HOLD_SECONDS) * random.uniform(0.5, 1.5)
        deadline = min([time.monotonic() + hold if len(groups) > 1 else math.inf, *map(until.__getitem__, avoided)])
        while True:
            if all(group.wait(timeout_seconds=1) for group in groups):
                return groups
            lack = capacity.shortfall(needs, ray.nodes())
            others = f", other than {', '.join(map(host_of, avoided))}," if avoided else ""
            if not keep_waiting(f"more nodes: it {lack}" if lack else f"{capacity.describe(needs)}{others} to be free"):
                release(groups)
                return []
            if time.monotonic() > deadline:
                break
        release(groups)
        time.sleep(random.uniform(0.2, 1.0))


def _replaceable(needs: Resources, suspects: list[str]) -> list[str]:
    """As many of the suspects, in their order, as the cluster can do without."""
    avoided, nodes = [], ray.nodes() if suspects else []
    for suspect in suspects:
        others = [node for node in nodes if node["NodeID"] != suspect]
        alive = any(node["Alive"] for node in nodes if node["NodeID"] == suspect)
        if alive and capacity.shortfall(needs, others) is None:
            avoided.append(suspect)
            nodes = others
    return avoided


def nodes_of(groups: list[PlacementGroup]) -> list[str]:
    """The id of each rank's node."""
    tables = [ray.util.placement_group_table(group)["bundles_to_node_id"] for group in groups]
    return [table[index] for table in tables for index in sorted(table)]


def host_of(node_id: str) -> str:
    return next((node["NodeManagerHostname"] for node in ray.nodes() if node["NodeID"] == node_id), "a lost node")


def _request(needs: Resources, avoided: list[str]) -> list[PlacementGroup]:
    by_domain = (needs.nodes_per_domain or 1) > 1
    size = needs.nodes_per_domain if by_domain and needs.nodes_per_domain else needs.nodes
    topology = {_NODE_LABEL: "STRICT_SPREAD"} | ({capacity.DOMAIN_LABEL: "STRICT_PACK"} if by_domain else {})
    selector = {capacity.ACCELERATOR_LABEL: needs.accelerator} if needs.accelerator else {}
    selector |= {_NODE_LABEL: f"!in({','.join(avoided)})"} if avoided else {}
    selectors = [selector] * size if selector else None
    bundles = [capacity.bundle(needs) or {"CPU": 0.01}] * size  # Ray refuses an empty bundle
    return [
        placement_group(bundles, topology_strategy=topology, bundle_label_selector=selectors)
        for _ in range(needs.nodes // size)
    ]


def release(groups: list[PlacementGroup]) -> None:
    for group in groups:
        remove_placement_group(group)
