"""Unrolled arithmetic on a tree of terms, with a row to each lane."""

import triton
import triton.language as tl


@triton.jit
def combine(table: tl.tuple, weights: tl.tuple, TREE: tl.constexpr) -> tl.tensor:
    """Σ weight · term over a `layout.Tree`, by Horner's rule: one multiply-add per term."""
    stack = weights[:1]
    for cell in tl.static_range(1, len(weights)):
        stack += (weights[cell],)
        # Close the subtrees that the next cell is not in.
        for depth in tl.static_range(
            len(TREE.paths[cell]) - 1, max(len(TREE.paths[(cell + 1) % TREE.size]) - 2, -1), -1
        ):
            closed = tl.fma(table[TREE.paths[cell][depth]], stack[depth + 1], stack[depth])
            stack = stack[:depth]
            stack += (closed,)
    return stack[0]


@triton.jit
def add_terms(sums: tl.tuple, table: tl.tuple, pull: tl.tensor, TREE: tl.constexpr) -> tl.tuple:
    """Each sum plus pull · term, over any stretch of a `layout.Tree`."""
    stack: tl.tuple = (pull,)
    added: tl.tuple = ()
    for cell in tl.static_range(len(sums)):
        if len(TREE.paths[cell]) == 0:
            added += (sums[cell] + pull,)
        else:
            stack = stack[: len(TREE.paths[cell])]
            for depth in tl.static_range(len(stack), len(TREE.paths[cell])):
                stack += (stack[depth - 1] * table[TREE.paths[cell][depth - 1]],)
            added += (tl.fma(stack[-1], table[TREE.paths[cell][-1]], sums[cell]),)
    return added


@triton.jit
def side_by_side(parts: tl.tuple) -> tl.tensor:
    """(rows, a power of two), padded with zeros. A store for each part would take long to compile."""
    ROWS: tl.constexpr = parts[0].shape[0]
    WIDTH: tl.constexpr = triton.next_power_of_2(len(parts))
    parts += (tl.zeros_like(parts[0]),) * (WIDTH - len(parts))
    for _ in tl.static_range(9):
        if len(parts) > 1:
            joined: tl.tuple = ()
            for at in tl.static_range(len(parts) // 2):
                joined += (tl.join(parts[at], parts[at + len(parts) // 2]),)
            parts = joined
    return parts[0].reshape(ROWS, WIDTH)
