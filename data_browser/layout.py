"""Draws a graph in layers: boxes with names from top to bottom, or, if it is large, tiles from left to right."""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

MOST_BOXES = 120

type Graph = Mapping[str, Sequence[str]]  # name -> what it follows, in dependency order
type Slot = tuple[str, int]  # a step in its own layer, or the lane of its edges through a later one


@dataclass(frozen=True)
class Style:
    """Sizes `across` a layer and `along` the flow, in pixels."""

    across: int
    along: int
    gap_across: int
    gap_along: int
    per_layer: int
    tiles: bool


BOXES = Style(across=204, along=44, gap_across=12, gap_along=32, per_layer=6, tiles=False)
TILES = Style(across=13, along=13, gap_across=4, gap_along=8, per_layer=32, tiles=True)
_LINE = 15  # the height of a line of a name, as in experiment.html
_LETTERS = 24  # that fit on one
_LANE = 4
_MARGIN = 6


@dataclass(frozen=True)
class Edge:
    source: str
    target: str
    path: str


@dataclass(frozen=True)
class Drawing:
    style: Style
    width: int
    height: int
    corners: dict[str, tuple[int, int]]
    edges: list[Edge]
    labels: dict[str, list[str]]  # the lines of each box's name


def without_shortcuts(graph: Graph, kept: set[str]) -> dict[str, list[str]]:
    """The graph among the `kept` steps, with no edge that a longer path already implies.

    For speed, a set of steps is held as an integer with one bit for each step.
    """
    names = list(graph)
    bits = {name: 1 << index for index, name in enumerate(names)}
    nearest: dict[str, int] = {}  # the kept steps that it reaches through no other kept step
    ancestors: dict[str, int] = {}
    reduced: dict[str, list[str]] = {}
    for name, parents in graph.items():
        nearest[name] = ancestors[name] = 0
        for parent in parents:
            nearest[name] |= bits[parent] if parent in kept else nearest[parent]
            ancestors[name] |= bits[parent] | ancestors[parent]
        if name in kept:
            reduced[name], candidates = [], nearest[name]
            while candidates:  # the latest candidate is a direct parent, since it is no other candidate's ancestor
                parent = names[candidates.bit_length() - 1]
                reduced[name].append(parent)
                candidates &= ~(bits[parent] | ancestors[parent])
    return reduced


def draw(graph: Graph) -> Drawing:
    labels = {name: _lines_of(name) for name in graph} if len(graph) <= MOST_BOXES else {}
    style = replace(BOXES, along=BOXES.along + _LINE * (max(map(len, labels.values())) - 1)) if labels else TILES
    depth = _depths(graph, style.per_layer)
    routes = {
        (parent, name): [
            (parent, depth[parent]),
            *((parent, layer) for layer in range(depth[parent] + 1, depth[name]) if not style.tiles),
            (name, depth[name]),
        ]
        for name, parents in graph.items()
        for parent in parents
    }
    middles, breadth = _place(depth, list(routes.values()), style)
    pitch = style.along + style.gap_along

    def point(across: float, along: float) -> tuple[int, int]:
        x, y = round(across) + _MARGIN, round(along) + _MARGIN
        return (y, x) if style.tiles else (x, y)

    def path(route: list[Slot]) -> str:
        pieces = []
        for above, below in itertools.pairwise(route):
            start, end = above[1] * pitch + style.along, below[1] * pitch
            if style.tiles:  # a browser paints thousands of straight lines faster than as many curves
                pieces.append("{},{} {},{}".format(*point(middles[above], start), *point(middles[below], end)))
                continue
            bend = (start + end) / 2
            spots = [(middles[above], start), (middles[above], bend), (middles[below], bend), (middles[below], end)]
            pieces.append("{},{}C{},{} {},{} {},{}".format(*(value for spot in spots for value in point(*spot))))
        return "M" + "L".join(pieces)

    corners = {name: point(middles[name, layer] - style.across / 2, layer * pitch) for name, layer in depth.items()}
    length = (max(depth.values(), default=0) + 1) * pitch - style.gap_along
    edges = [Edge(*ends, path(route)) for ends, route in routes.items()]
    return Drawing(style, *point(breadth + _MARGIN, length + _MARGIN), corners, edges, labels)


def _lines_of(name: str) -> list[str]:
    """A name in lines that fit a box, broken after a slash, or failing that after a hyphen or an underscore."""
    return re.findall(rf".{{1,{_LETTERS}}}$|.{{1,{_LETTERS - 1}}}/|.{{1,{_LETTERS - 1}}}[-_]|.{{{_LETTERS}}}", name)


def _depths(graph: Graph, per_layer: int) -> dict[str, int]:
    """Each step's layer: the first one after its parents' that has room."""
    depth: dict[str, int] = {}
    filled: dict[int, int] = defaultdict(int)
    for name, parents in graph.items():
        layer = max((depth[parent] + 1 for parent in parents), default=0)
        while filled[layer] == per_layer:
            layer += 1
        depth[name] = layer
        filled[layer] += 1
    return depth


def _place(depth: dict[str, int], routes: list[list[Slot]], style: Style) -> tuple[dict[Slot, float], float]:
    """The middle of each slot, and the breadth of the widest layer. A layer is ordered by where its edges come from."""
    above: dict[Slot, set[Slot]] = {slot: set() for slot in depth.items()}
    for route in routes:
        for earlier, later in itertools.pairwise(route):
            above.setdefault(later, set()).add(earlier)
    layers: dict[int, list[Slot]] = defaultdict(list)
    for slot in above:
        layers[slot[1]].append(slot)

    def size(slot: Slot) -> int:
        return style.across if depth[slot[0]] == slot[1] else _LANE

    def breadth_of(slots: list[Slot]) -> int:
        return sum(size(slot) + style.gap_across for slot in slots) - style.gap_across

    breadth = max(map(breadth_of, layers.values()), default=0)
    middles: dict[Slot, float] = {}
    for layer in sorted(layers):
        slots = layers[layer]
        pull = {slot: statistics.fmean([middles[each] for each in above[slot]] or [breadth / 2]) for slot in slots}
        position = (breadth - breadth_of(slots)) / 2
        for slot in sorted(slots, key=lambda slot: (pull[slot], slot[0])):
            middles[slot] = position + size(slot) / 2
            position += size(slot) + style.gap_across
    return middles, breadth
