"""An `s3://` source, through the real client, from a stand-in on loopback."""

import gzip
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.data.corpora import json_lines, prose
from tests.data.stand_ins import FileServer, run_against

EXPERIMENT = """
from marin import run_steps
from marin.data import Source, read, read_stats

step = read("read", Source("s3://lab/*.jsonl*"), shard_megabytes=0.01)
print(read_stats(run_steps([step], prefix="store", backend="inline")[step])["bytes"])
"""


class Bucket(FileServer):
    def answer(self):
        url = urlsplit(self.path)
        if url.path != "/lab":
            return self.send_file(url.path.removeprefix("/lab/"))
        (prefix,) = parse_qs(url.query).get("prefix", [""])
        entries = "".join(
            f"<Contents><Key>{name}</Key><Size>{len(content)}</Size></Contents>"
            for name, content in self.server.files.items()
            if name.startswith(prefix)
        )
        return self.send(200, f"<ListBucketResult>{entries}</ListBucketResult>".encode())


@pytest.mark.slow
def test_a_buckets_files_are_listed_and_read_in_ranges(tmp_path):
    texts = prose(0, 40)
    files = {
        "a.jsonl": json_lines(texts[:30]).encode(),
        "b.jsonl.gz": gzip.compress(json_lines(texts[30:]).encode()),
        "notes.txt": b"not selected",
    }
    settings = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    done = run_against(Bucket, files, EXPERIMENT, tmp_path, "AWS_ENDPOINT_URL", **settings)
    assert done.stdout.split()[-1:] == [str(len("".join(texts)))], done.stderr
