"""A ladder that another trainer logged, with as many rows as the real run has updates."""

import csv
import json

from full_size_stages import UPDATES, Meter, Scenario
from marin.scaling.ladder_table import read_table

RUNS = 5


def ladder_tables(rows: int, meter: Meter) -> None:
    def row(number: int) -> dict:
        update, run = divmod(number, RUNS)
        return {"run": f"r{run}", "params": 10**8 << run, "tokens": 10**6 * (update + 1), "loss": 3 + 1 / (update + 1)}

    with (meter.folder / "ladder.csv").open("w") as file:
        csv.writer(file).writerows([row(0), *(row(number).values() for number in range(rows))])
    with (meter.folder / "ladder.jsonl").open("w") as file:
        file.writelines(json.dumps(row(number) | {f"metric{number}": 1}) + "\n" for number in range(rows))
    stages = {"ladder.csv": "Read a ladder: CSV", "ladder.jsonl": "Read a ladder: JSON, a new key in each row"}
    for name, stage in stages.items():
        with meter.stage(stage, rows, "rows", real=UPDATES):
            assert len(read_table(str(meter.folder / name)).curves) == RUNS


SCENARIOS = [Scenario(ladder_tables, UPDATES // 100)]
