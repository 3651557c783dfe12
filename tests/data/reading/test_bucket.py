import gzip

import numpy as np
import pytest

from marin import run_steps
from marin.data import DataSpec, Mixture, Source, mix, prepare
from marin.data.mixing import pools
from marin.data.mixing.sequences import Sequences
from marin.executor.store.storage import to_path
from tests.data.corpora import json_lines, prose


@pytest.mark.slow
def test_a_corpus_in_a_bucket_gives_the_results_and_sequences_of_one_in_a_folder(tmp_path, gcs_prefix, monkeypatch):
    monkeypatch.setattr(pools, "IN_MEMORY_TOKENS", 0)
    files = {
        "a.jsonl": json_lines(prose(0, 60)).encode(),
        "b.jsonl.gz": gzip.compress(json_lines(prose(1, 9)).encode()),
    }

    def prepared(root):
        for name, content in files.items():
            to_path(f"{root}/{name}").write_bytes(content)
        spec = DataSpec({"web": Source(f"{root}/*.jsonl*")}, shard_megabytes=0.04)
        mixture = mix("mix", prepare(spec, vocab_size=300, topics=2), tokens=1000, context=16)
        steps = [mixture.step, mixture.sources["web"].step]
        plan, cells = map(run_steps(steps, prefix=f"{root}/store").__getitem__, steps)
        opened = Mixture(plan / mixture.plan.subpath, {"web": cells})
        return cells.digest, Sequences([(0, opened, 16)], seed=0).read(range(50))

    (local_digest, local), (remote_digest, remote) = prepared(tmp_path), prepared(gcs_prefix)
    assert local_digest == remote_digest
    assert np.array_equal(local, remote)
