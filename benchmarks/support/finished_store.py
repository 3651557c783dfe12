"""A store as the `full` hero would leave it, with all of its records and none of its data.

The graph and the keys are the real ones, and the records are written by the store's own code. Only the manifests and
the losses are made up: each shard is a part with the files that its stage writes.

python benchmarks/support/finished_store.py FOLDER SOURCES SHARDS LAUNCHES UPDATES
"""

import json
import random
import sys
import time
from pathlib import Path

from marin.executor import Store
from marin.executor.driver.journal import Journal, Origin
from marin.executor.planning.graph import build_graph, select
from marin.executor.planning.node import Node
from marin.executor.planning.plan import Choices, Plan
from marin.executor.store import records
from marin.executor.store.content import Manifest, digest_of
from marin.executor.store.launches import launch_url, list_launches, new_id
from marin.executor.store.records import End, PartRecord, Start
from marin.scaling import Target
from marin.scaling.curves import CHECKPOINTS, Curve, Point
from marin.scaling.forecaster import predict
from marin.train import Evaluation, Metric, Run
from marin.train.records.history import write_history

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "experiments"))
import hero_535b

_TOKEN_FILES = [f"input_ids/{array}/{file}" for array in ("data", "offsets") for file in ("c/0", "zarr.json")]
# By the last word of a step's name: the files of one of its parts.
FILES_OF_A_SHARD = {
    "read": ["documents-00000.parquet"],
    "screen": ["rows.npy"],
    "curate": ["documents-00000.parquet"],
    "tokenize": ["bytes.npy", *_TOKEN_FILES, "shard_ledger.json"],
    "sort": ["bytes.npy", *_TOKEN_FILES, "shard_ledger.json"],
    "duplicates": ["keys-0000.parquet", "keys-0001.parquet"],
}
RUNG_UPDATES = 0.05  # as a share of the hero's


def forge(folder: Path, sources: int, shards: int, launches: int, updates: int) -> None:
    """Write `data.yaml`, and a `store` in which the hero's script finds every step for that data cached."""
    listed = {f"s{n}": {"url": f"hf://datasets/a/s{n}", "pin": "1", "tokens": 23e12 / sources} for n in range(sources)}
    folder.mkdir(parents=True, exist_ok=True)
    (data := folder / "data.yaml").write_text(json.dumps({"vocab_size": 128_256, "sources": listed}))
    voyage = hero_535b.declare(hero_535b.Options(scale="full", data=str(data)))
    store, origin = Store(folder / "store"), Origin(str(folder / "hero.py"), "full", None)
    plan = Plan(store, select(build_graph([voyage.report, voyage.export]), set()), Choices(), origin.series)
    for node in plan.nodes:
        plan.decide(node)
        stage = node.name.rpartition("/")[2]
        count = shards if stage == "duplicates" else shards // sources if stage in FILES_OF_A_SHARD else 0
        _publish(node, count, [*FILES_OF_A_SHARD.get(stage, ()), "part.json"])
        plan.decide(node)
        if "active_params" in node.step.facts and "tokens" in node.step.facts and node.result:
            share = 1 if "/hero/" in node.name else RUNG_UPDATES
            _write_run(node, voyage.target, int(updates * share * (0.8 if stage == "pretrain" else 1)))
    journal = Journal(plan, origin)
    journal.flush("done")
    _repeat_launch(store, journal.launch.id, origin.series, launches - 1)


def _publish(node: Node, shards: int, files: list[str]) -> None:
    assert node.entry is not None
    rng = random.Random(node.name)

    def manifest(names: list[str]) -> Manifest:
        return {name: [rng.getrandbits(27), rng.getrandbits(32)] for name in names}

    held, parts = manifest(files), {}
    held_digest = digest_of(held)
    for order, name in enumerate([*(f"shard-{n:06d}" for n in range(shards)), *sorted(node.wanted_parts)]):
        parts[name] = vars(PartRecord(name, f"1.parts/{name}", held_digest, held, 1, order, time.time()))
    read = (found for other in node.dependents for found in other.identity.inputs.values() if found.step is node.step)
    own = manifest(sorted({found.subpath for found in read if found.subpath and not found.part}))
    identity, now, url = node.identity.record(node.digests, node.labels), time.time(), f"{node.entry.url}/1"
    inputs = {
        path: {"step": producer.name, "key": producer.entry.key, "attempt": 1, "digest": node.digests.get(path)}
        | {"part": node.identity.inputs[path].part, "subpath": node.identity.inputs[path].subpath}
        for path, producer in node.producers.items()
        if producer.entry
    }
    needs = node.step.resources
    start = Start(
        1, "", "", now, identity, inputs, {}, {}, False, 60, 0, vars(needs), dict(node.step.facts), {}, None, {}
    )
    digest = digest_of(own, {name: part["files"] for name, part in parts.items()})
    end = End("done", 1, now, digest=digest, files=own, parts=parts, watched=identity["watched"])
    storage = Store(node.entry.prefix).storage
    storage.write(f"{url}.start.json", records.encode(start))
    storage.write(f"{url}.end.json", records.encode(end))


def _loss(params: float, tokens: float) -> float:
    return 1.6 + 40 / params**0.22 + 75 / tokens**0.22


def _write_run(node: Node, hero: Target, updates: int) -> None:
    """A history that ends on its forecast. Every run has the hero's size, which no measurement depends on."""
    assert node.result is not None
    sizes = [(hero.params / shrink, hero.tokens / shrink) for shrink in (300, 100, 30, 10)]
    ladder = [
        Curve(f"{params:g}", params, tokens, None, tuple(Point(at, _loss(params, tokens * at)) for at in CHECKPOINTS))
        for params, tokens in sizes
    ]
    batch, rng = int(hero.tokens // updates), random.Random(0)
    run = Run(int(hero.params), int(hero.params), int(6 * hero.params), updates, batch * updates)
    run.forecast = predict(ladder, Target(hero.params, hero.tokens)).to_json()
    for step in range(1, updates + 1):
        loss = _loss(hero.params, step * batch)
        figures = (rng.random() for _ in range(4))
        run.metrics.append(Metric(step, step * batch, loss + rng.gauss(0, 0.005), *figures))
        if step % max(updates // 20, 1) == 0 or step == updates:
            run.evaluations.append(Evaluation(step, step * batch, step / updates, loss, {"web": loss}))
    node.result.output.path.mkdir(exist_ok=True)
    write_history(run, node.result.output.path)


def _repeat_launch(store: Store, launch_id: str, series: str, times: int) -> None:
    files = {
        number: Path(launch_url(store.prefix, launch_id, number)).read_text()
        for number in (None, *list_launches(store.prefix)[launch_id])
    }
    for _ in range(times):
        other = new_id(series)
        for number, text in files.items():
            Path(launch_url(store.prefix, other, number)).write_text(text.replace(launch_id, other))


if __name__ == "__main__":
    forge(Path(sys.argv[1]), *map(int, sys.argv[2:]))
