"""The arrays of a checkpoint or a safetensors file, from its manifest or header. No weights are read."""

import json
import math
import re

from upath import UPath

from data_browser.viewers.cells import cell_of
from data_browser.viewers.paging import PageWindow, take_page
from data_browser.visit import Shown
from marin import MarinError
from marin.model.safetensors_files import read_header

MANIFEST = "manifest.json"
ARRAYS = 200


def view_checkpoint(manifest: bytes, window: PageWindow) -> Shown:
    """The manifest is read here, because Levanter's own reader would bring JAX into the server."""
    arrays = []
    for array in json.loads(manifest)["arrays"]:
        bits = re.search(r"\d+", array["dtype"])  # float32, bfloat16, float8_e4m3fn; bool has none
        arrays.append(array | {"bytes": math.prod(array["shape"]) * (int(bits[0]) if bits else 8) // 8})
    return _listed("checkpoint", arrays, window)


def view_safetensors(file: UPath, window: PageWindow) -> Shown:
    try:
        header = read_header(file)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise MarinError(f"{file.name} is cut short, or is no safetensors file ({error}).") from None
    arrays = [
        {"path": name, "shape": entry.shape, "dtype": entry.dtype, "bytes": entry.end - entry.start}
        for name, entry in header.items()
    ]
    return _listed("safetensors", arrays, window)


def _listed(kind: str, arrays: list[Shown], window: PageWindow) -> Shown:
    def cut(array: Shown) -> Shown:
        return array | {"name": cell_of(array["path"], window), "values": math.prod(array["shape"])}

    page = take_page(enumerate(arrays), window, ARRAYS, lambda array: array["path"], cut)
    return {"kind": kind, "page": page, "total": len(arrays), "bytes": sum(array["bytes"] for array in arrays)}
