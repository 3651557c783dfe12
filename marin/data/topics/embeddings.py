"""Documents as unit vectors: TF-IDF of hashed words, a hub's sentence encoder, or the user's own function."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from marin.data.curation.words import Words
from marin.data.spec import Embedder
from marin.data.tokens.special import plain_tokenizer
from marin.data.tokens.tokenizer import TOKENIZER, hub_file
from marin.errors import MarinError

BUCKETS = 2048
MODEL_TOKENS = 256
_MODEL_BATCH = 16


def word_counts(words: Words) -> np.ndarray:
    """[document, bucket]: counts of words, hashed into buckets. Numbers and very short words are left out."""
    first = np.frombuffer(words.text, np.uint8)[words.starts]
    telling = (words.ends - words.starts > 2) & (first > ord("9"))
    cells = words.documents[telling] * BUCKETS + (words.hashes[telling] % np.uint64(BUCKETS)).astype(np.int64)
    return np.bincount(cells, minlength=len(words.counts) * BUCKETS).reshape(-1, BUCKETS).astype(np.float32)


def embed(texts: list[bytes], words: Words, model: str | Embedder | None, idf: np.ndarray) -> np.ndarray:
    if model is None:
        vectors = np.sqrt(word_counts(words)) * idf
    else:
        function = _sentence_encoder(model) if isinstance(model, str) else model
        vectors = np.asarray(function([text.decode() for text in texts]), np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
            raise MarinError(
                f"`embedding` must give one row of finite numbers for each text, but for {len(texts)} texts "
                f"it gave the shape {vectors.shape}, or a NaN."
            )
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


@functools.lru_cache(maxsize=1)
def _sentence_encoder(model: str) -> Embedder:
    """The mean of a model's last hidden states, through its ONNX export, which needs no PyTorch."""
    try:
        import onnxruntime
    except ImportError:
        raise MarinError("An `embedding` model needs ONNX Runtime: pip install 'marin[embeddings]'.") from None

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # a task has one core
    session = onnxruntime.InferenceSession(_model_file(model, "onnx/model.onnx"), options)
    tokenizer = plain_tokenizer(Tokenizer.from_file(_model_file(model, TOKENIZER)))
    tokenizer.enable_truncation(MODEL_TOKENS)
    tokenizer.enable_padding()

    def encode(texts: list[str]) -> Any:
        means = []
        for start in range(0, len(texts), _MODEL_BATCH):
            batch = tokenizer.encode_batch([text[: 16 * MODEL_TOKENS] for text in texts[start : start + _MODEL_BATCH]])
            ids, mask = np.array([e.ids for e in batch]), np.array([e.attention_mask for e in batch])
            feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            states = session.run(None, {given.name: feeds[given.name] for given in session.get_inputs()})[0]
            means.append((states * mask[..., None]).sum(axis=1) / np.maximum(mask.sum(axis=1, keepdims=True), 1))
        return np.concatenate(means)

    return encode


def _model_file(model: str, name: str) -> str:
    file = Path(model, name) if Path(model).is_dir() else hub_file(model, name, cached_first=True)
    if file is None or not file.exists():
        raise MarinError(f"The embedding model {model} has no {name}. Choose one with an ONNX export.")
    return str(file)
