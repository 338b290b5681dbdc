"""Cuts a call's autograd graph into stages, which backward can run one after another.

autograd stops at the edges whose gradients it is asked for only if none of them leads to another.
So a cut lies at a node that all later ones have to pass, as a residual stream's are. A node with
one input may lead around it, as a tied weight's cast does: it waits for the stage of that input.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge

from safetrain.compat import autograd


class Stage(NamedTuple):
    nodes: set[Any]  # Those that it runs.
    leaves: list[Tensor]  # Those whose gradients are complete after it.
    edges: list[GradientEdge]  # Where it hands gradients on to later stages.


def cut(
    nodes: Sequence[Any],
    sizes: Mapping[int, int],
    least: float,
    hooked: Collection[int] = (),
    checkpoints: Sequence[tuple[int, int]] = (),
) -> list[Stage]:
    """All stages but the last, in backward's order. Each has leaves of the ``least`` size together.

    ``sizes`` are by the leaves' ids, and any other leaf waits for the last stage. ``hooked`` are
    the numbers of the nodes whose tensors have hooks, which would run twice at a cut.
    ``checkpoints`` are ranges of node numbers, each of which would be recomputed twice.
    """
    nodes = sorted(nodes, key=autograd.node_number)
    if (found := _oldest_inputs(nodes, sizes)) is None:
        return []
    oldest, can_wait, leaves_at = found
    for first, end in checkpoints:
        start, stop = (bisect.bisect_left(nodes, x, key=autograd.node_number) for x in (first, end))
        for index in range(start, stop):
            oldest[index], can_wait[index] = min(oldest[index], start - 0.5), False
    stages: list[Stage] = []
    leaves: list[Tensor] = []
    left = sum(sizes[id(leaf)] for each in leaves_at.values() for leaf in each)
    reach, size, top, waiting = math.inf, 0, len(nodes), list[int]()
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        is_hooked = bool(hooked) and autograd.node_number(node) in hooked
        if size >= least and size < left and reach >= index and not is_hooked:
            new = range(index + 1, top)
            runs = {nodes[each] for each in (*waiting, *new) if oldest[each] >= index}
            waiting = [each for each in (*waiting, *new) if oldest[each] < index]
            ends = [node, *(nodes[each] for each in waiting if each < top)]
            stages.append(Stage(runs, leaves, [x for end in ends for x in autograd.edges_to(end)]))
            leaves, left, size, top = [], left - size, 0, index + 1
        if oldest[index] < reach and (is_hooked or not can_wait[index]):
            reach = oldest[index]
        for leaf in leaves_at.get(index, ()):
            leaves.append(leaf)
            size += sizes[id(leaf)]
    return stages


def _oldest_inputs(
    nodes: list[Any], early: Collection[int]
) -> tuple[list[float], list[bool], dict[int, list[Tensor]]] | None:
    """For each node, its oldest input's index and whether it has just one; and its new leaves.

    An ``early`` leaf counts as made just before its first use. None if an input is the newer node.
    """
    indices: dict[Any, float] = {}
    oldest, is_single, leaves_at = list[float](), list[bool](), dict[int, list[Tensor]]()
    for index, node in enumerate(nodes):
        lowest, count = float(index), 0
        for earlier, _ in node.next_functions:
            if earlier is None:
                continue
            if (found := indices.get(earlier)) is None:
                if type(earlier) is not autograd.LeafNode:
                    return None
                found = indices[earlier] = index - 0.5 if id(earlier.variable) in early else -1
                if found != -1:
                    leaves_at.setdefault(index, []).append(earlier.variable)
            lowest, count = found if found < lowest else lowest, count + 1
        indices[node] = index
        oldest.append(lowest)
        is_single.append(count == 1)
    return oldest, is_single, leaves_at
