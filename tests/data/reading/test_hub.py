"""The hub's data sets and models, through the real client, from a stand-in on loopback."""

import json
from urllib.parse import unquote, urlsplit

import pytest

from tests.data.corpora import json_lines, prose
from tests.data.stand_ins import COMMIT, FileServer, run_against
from tests.data.tokens.test_tokens import save_tokenizer

EXPERIMENT = """
from marin import run_steps
from marin.data import load_data_file, prepare, read_stats

corpus = prepare(load_data_file("data.yaml"))
step = corpus.tokens["web"].step
print(corpus.vocab_size, read_stats(run_steps([step], prefix="store", backend="inline")[step])["documents"])
"""


class Hub(FileServer):
    def do_POST(self):
        wanted = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.wfile.write(
            self.send(200, json.dumps([e for e in self.entries() if f"={e['path']}&" in f"{wanted}&"]).encode())
        )

    def entries(self):
        files = [
            {"type": "file", "path": p, "size": len(b), "oid": COMMIT} for p, b in self.server.files.items() if "/" in p
        ]
        return [{"type": "directory", "path": "data", "oid": COMMIT}, *files]

    def answer(self):
        path = unquote(urlsplit(self.path).path)
        if "/tree/" in path:
            folder, *files = self.entries()
            listed = (
                files
                if path.endswith("/data")
                else [folder, *files]
                if "recursive=true" in self.path.lower()
                else [folder]
            )
            return self.send(200, json.dumps(listed).encode())
        if path.startswith("/api/"):
            return self.send(200, json.dumps({"id": "lab/corpus", "sha": COMMIT}).encode())
        return self.send_file(path.partition("/resolve/")[2].partition("/")[2])


@pytest.mark.slow
def test_a_hubs_data_set_is_tokenized_with_a_hubs_tokenizer(tmp_path):
    save_tokenizer(tmp_path, "bpe")
    (tmp_path / "wiki.txt").write_text("unrelated")
    (tmp_path / "data.yaml").write_text(
        "tokenizer: lab/model\nshard_megabytes: 0.01\neval: {wiki: wiki.txt}\n"
        "sources: {web: {url: 'hf://datasets/lab/corpus/data/[1-2]*.jsonl', pin: first}}"
    )
    files = {f"data/{seed}.jsonl": json_lines(prose(seed, 20)).encode() for seed in (1, 2, 3)}
    files["tokenizer.json"] = (tmp_path / "bpe/tokenizer.json").read_bytes()
    settings = {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = run_against(Hub, files, EXPERIMENT, tmp_path, "HF_ENDPOINT", **settings)
    assert done.stdout.split()[-2:] == ["320", "40"], done.stderr
