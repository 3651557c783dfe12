"""What a cluster can take: whether its nodes hold a step, and how many tasks at once."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import replace

from marin.basics import outages
from marin.basics.formatting import plural
from marin.executor.step import Resources

ACCELERATOR_LABEL = "ray.io/accelerator-type"
DOMAIN_LABEL = "ray.io/gpu-domain"

_FIRST_TASKS, _FEWEST_TASKS, _DOUBLING_SECONDS = 32, 4, 10.0
# A new GCS bucket takes 1,000 writes a second, and twice that every 20 minutes. A busy task makes about two.
_TASKS_FOR_A_COLD_BUCKET, _WARMING_SECONDS = 512, 20 * 60.0


class Ramp:
    """How many tasks may be in flight against a bucket or a server: few at first, and fewer again in an outage."""

    def __init__(self, launched_at: float) -> None:
        self._launched_at = launched_at
        self._allowed = float(_FIRST_TASKS)
        self._asked_at = time.monotonic()

    def allows(self, limit: float) -> float:
        if not outages.known_places():  # all is on disks
            return limit
        now = time.monotonic()
        doublings = min((now - self._asked_at) / _DOUBLING_SECONDS, 1) * (-1 if outages.current_outage() else 1)
        warmth = min(max(time.time() - self._launched_at, 0) / _WARMING_SECONDS, 20)
        most = min(limit, _TASKS_FOR_A_COLD_BUCKET * 2**warmth)
        self._allowed, self._asked_at = min(max(self._allowed * 2**doublings, _FEWEST_TASKS), most), now
        return self._allowed


def bundle(needs: Resources) -> dict[str, float]:
    """One node's share, in Ray's terms."""
    amounts = {"CPU": needs.cpu, "GPU": needs.gpu, "memory": needs.memory_bytes}
    return {name: amount for name, amount in amounts.items() if amount}


def fitted_to(needs: Resources, machine: dict[str, float]) -> Resources:
    """Cap a step's cores at this machine's, so that a script for a larger one still runs on a laptop."""
    return replace(needs, cpu=min(needs.cpu, machine.get("CPU", 0)))


def describe(needs: Resources) -> str:
    each = _amounts(bundle(needs), needs.accelerator)
    domains = f", in NVLink domains of {needs.nodes_per_domain}" if (needs.nodes_per_domain or 1) > 1 else ""
    return f"a node with {each}" if needs.nodes == 1 else f"{needs.nodes} nodes with {each} each{domains}"


def shortfall(needs: Resources, nodes: list[dict]) -> str | None:
    """What these nodes lack to hold the step, even when idle, or None if they could."""
    alive = [node for node in nodes if node["Alive"]]
    fitting = [node for node in alive if _fits(needs, node)]
    usable = len(fitting)
    size = needs.nodes_per_domain or 1
    if size > 1:
        domains = Counter(node["Labels"][DOMAIN_LABEL] for node in fitting if DOMAIN_LABEL in node["Labels"])
        usable = sum(count // size * size for count in domains.values())
    if usable >= needs.nodes:
        return None
    kinds = Counter(_amounts(node["Resources"], node["Labels"].get(ACCELERATOR_LABEL)) for node in alive)
    has = "; ".join(f"{plural(count, 'node')} with {kind}" for kind, count in kinds.most_common(4))
    grouping = f", of which {usable} form whole domains by the label {DOMAIN_LABEL}" if usable < len(fitting) else ""
    missing = plural(needs.nodes - usable, "such node")
    return f"needs {describe(needs)}, but the cluster has {has}{grouping}. Missing: {missing}"


def _fits(needs: Resources, node: dict) -> bool:
    right_card = needs.accelerator in (None, node["Labels"].get(ACCELERATOR_LABEL))
    return right_card and all(node["Resources"].get(name, 0) >= amount for name, amount in bundle(needs).items())


def _amounts(amounts: dict[str, float], accelerator: str | None) -> str:
    cpus, gpus, memory = (amounts.get(name, 0) for name in ("CPU", "GPU", "memory"))
    words = [plural(gpus, f"{accelerator} GPU" if accelerator else "GPU")] if gpus else []
    words.append(plural(cpus, "CPU"))
    return ", ".join([*words, f"{memory / 1e9:.3g} GB"] if memory else words)
