"""Turning a chart into an image, with no browser and no network."""

from __future__ import annotations

from typing import TYPE_CHECKING

from marin.drawing.vega import Spec
from marin.errors import MarinError

if TYPE_CHECKING:
    from upath import UPath

IMAGE_SUFFIXES = (".svg", ".png", ".pdf")


def to_svg(chart: Spec) -> str:
    import vl_convert

    return vl_convert.vegalite_to_svg(chart, allowed_base_urls=[])


def _to_pdf(svg: str) -> bytes:
    import vl_convert

    return vl_convert.svg_to_pdf(svg)


def write_chart(folder: UPath, name: str, svg: str) -> None:
    """Write NAME.svg and NAME.pdf, a pair that the browser shows on a step's page."""
    (folder / f"{name}.svg").write_text(svg, encoding="utf-8")
    (folder / f"{name}.pdf").write_bytes(_to_pdf(svg))


def check_image_path(path: str) -> None:
    if not path.lower().endswith(IMAGE_SUFFIXES):
        raise MarinError(f"Cannot tell the kind of image from {path!r}. End it in {', '.join(IMAGE_SUFFIXES)}.")


def save_image(chart: Spec, path: UPath) -> None:
    import vl_convert

    check_image_path(str(path))
    svg, ending = to_svg(chart), path.name.lower()
    if ending.endswith(".svg"):
        image = svg.encode()
    else:
        image = vl_convert.svg_to_png(svg, scale=2) if ending.endswith(".png") else _to_pdf(svg)
    try:
        path.write_bytes(image)
    except (OSError, ValueError) as error:
        raise MarinError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None
