"""The hero script's time from an empty store and with nothing compiled, beside that of an earlier commit.

python benchmarks/miniature.py                  # smoke and local, beside the first release
python benchmarks/miniature.py smoke --peer main

Both use this environment, and so the same libraries and the same corpus.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from marin.basics.formatting import table

ROOT = Path(__file__).parent.parent
TARGETS = {"smoke": 0.7, "local": 0.6}  # of the first release's time


def seconds_of_launch(tree: Path, scale: str, folder: Path) -> float:
    environment = os.environ | {"PYTHONPATH": str(tree), "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"  # as Marin sets it for its own folder
    command = [sys.executable, tree / "experiments/hero_535b.py", "--scale", scale, "--prefix", folder / "store"]
    with (folder / "log").open("a") as log:
        began = time.perf_counter()
        if subprocess.run(command, env=environment, cwd=folder, stdout=log, stderr=log).returncode:
            sys.exit((folder / "log").read_text()[-3000:])
        return time.perf_counter() - began


def trained(scale: str, folder: Path) -> tuple[list[tuple[int, int, int]], float]:
    """Each run's parameters, updates and tokens, and the hero's last held-out loss."""
    runs = [json.loads(file.read_text()) for file in sorted(folder.glob(f"store/{scale}/*/midtrain/*/1/run.json"))]
    sizes = [(run["total_params"], run["total_steps"], run["total_tokens"]) for run in runs]
    return sizes, runs[0]["evaluations"][-1]["loss"]


def compare(scale: str, peer: Path, folder: Path) -> list[str]:
    theirs, ours = folder / f"{scale}-peer", folder / scale
    for each in (theirs, ours):
        each.mkdir()
    before, now = seconds_of_launch(peer, scale, theirs), seconds_of_launch(ROOT, scale, ours)
    again = statistics.median(seconds_of_launch(ROOT, scale, ours) for _ in range(5))
    (their_sizes, their_loss), (sizes, loss) = trained(scale, theirs), trained(scale, ours)
    if sizes != their_sizes:
        sys.exit(f"The two trained different runs: {their_sizes} and {sizes}.")
    ratio = f"{now / before:.2f} ({TARGETS[scale]})"
    return [scale, f"{before:.0f}", f"{now:.0f}", ratio, f"{again:.2f}", f"{their_loss:.4f}, {loss:.4f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scales", nargs="*", metavar="scale", help="smoke or local; by default both")
    parser.add_argument("--peer", default="de84f1c", help="a commit; by default the first release")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the stores and logs")
    options = parser.parse_args()
    if unknown := set(options.scales) - set(TARGETS):
        parser.error(f"There is no scale {', '.join(unknown)} here. Choose from {', '.join(TARGETS)}.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        (peer := folder / "peer").mkdir(parents=True)
        archive = subprocess.run(["git", "archive", options.peer], cwd=ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", peer], input=archive.stdout, check=True)
        for tree in (peer, ROOT):
            compileall.compile_dir(tree / "marin", quiet=1)
        rows = [compare(scale, peer, folder) for scale in options.scales or TARGETS]
    heading = ["scale", "peer, s", "now, s", "ratio (target)", "again, s (target 0.6)", "the hero's losses"]
    print(table([heading, *rows], right_aligned=range(1, 5)))


if __name__ == "__main__":
    main()
