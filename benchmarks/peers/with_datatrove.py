"""datatrove's side of data.py, with its default settings. It runs in datatrove's own environment."""

import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup
from datatrove.pipeline.dedup.minhash import MinhashConfig
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter


def count_lines(folder: str) -> int:
    return sum(file.read_bytes().count(b"\n") for file in Path(folder).glob("*.jsonl"))


def main(cores: int, task: str, corpus: str, tokenizer: str, output: str) -> None:
    def run(name: str, pipeline: list, tasks: int = cores) -> None:
        # Forked workers start at once. The default start method imports datatrove again in every stage.
        settings = {"workers": min(cores, tasks), "logging_dir": f"{output}/logs/{name}", "start_method": "fork"}
        LocalPipelineExecutor(pipeline, tasks=tasks, **settings).run()

    if task == "tokenize":
        # Marin's step does not shuffle either.
        writer = DocumentTokenizer(f"{output}/tokens", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
        run("tokenize", [JsonlReader(corpus), writer])
        print(sum(file.stat().st_size for file in Path(output, "tokens").glob("*.ds")) // 2)
        return

    signatures, buckets, clusters, kept = (f"{output}/{name}" for name in ("signatures", "buckets", "clusters", "kept"))
    run("sign", [JsonlReader(corpus), dedup.MinhashDedupSignature(signatures)])
    run("match", [dedup.MinhashDedupBuckets(signatures, buckets)], MinhashConfig().num_buckets)
    run("cluster", [dedup.MinhashDedupCluster(buckets, clusters)], 1)
    run("filter", [JsonlReader(corpus), dedup.MinhashDedupFilter(clusters), JsonlWriter(kept, compression=None)])
    print(count_lines(corpus) - count_lines(kept))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
