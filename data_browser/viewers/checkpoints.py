"""A checkpoint's arrays, from Levanter's manifest. Levanter's own reader would bring JAX into the server."""

import json
import math
import re

from data_browser.viewers.paging import PageWindow, take_page
from data_browser.visit import Shown

MANIFEST = "manifest.json"
ARRAYS = 200


def view_checkpoint(manifest: bytes, window: PageWindow) -> Shown:
    arrays = []
    for array in json.loads(manifest)["arrays"]:
        bits = re.search(r"\d+", array["dtype"])  # float32, bfloat16, float8_e4m3fn; bool has none
        values = math.prod(array["shape"])
        arrays.append({**array, "values": values, "bytes": values * (int(bits[0]) if bits else 8) // 8})
    page = take_page(enumerate(arrays), window, ARRAYS, lambda array: array["path"], lambda array: array)
    return {"kind": "checkpoint", "page": page, "total": len(arrays), "bytes": sum(row["bytes"] for row in arrays)}
