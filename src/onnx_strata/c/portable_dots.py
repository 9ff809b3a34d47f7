"""Spells in plain C what a target's matrix instruction computes, for a target whose headers leave it out."""

from __future__ import annotations

from onnx_strata.c.text import c_type
from onnx_strata.dialects.dtypes import BF16, F16, I32, U4, DType
from onnx_strata.dialects.targets import Matrix

_WIDENED = {F16: "strata_decode({}, 5, 10, STRATA_IEEE)", BF16: "strata_f32_from_bits((uint32_t){} << 16)"}

_DEFINITION = """\
/* Adds {depth} products to each of {rows} by {columns} sums. */
static inline {sums} {function}({sums} sums, const {x} *x, const {w} *w) {{
    static const int order[] = {{{order}}};
    STRATA_UNROLL for (int l = 0; l < {lanes}; l++) {{
        {total} total = ({total}){sum};
        for (int k = 0; k < {depth}; k++) total += ({total})({activation} * {weight});
        {sum} = ({element})total;
    }}
    return sums;
}}"""


def portable_dot(matrix: Matrix) -> str:
    depth, columns, lanes = matrix.depth, matrix.columns, matrix.rows * matrix.columns
    turn = matrix.turn or depth
    place = f"(k / {turn} * {columns} + l % {columns}) * {turn} + k % {turn}"
    nibble = f"(w[k / 8 * {columns} + l] >> k % 8 * 4 & 15)"
    return _DEFINITION.format(
        function=matrix.function,
        depth=depth,
        rows=matrix.rows,
        columns=columns,
        lanes=lanes,
        order=", ".join(map(str, matrix.order or range(depth))),
        sums=c_type(matrix.sums.vector(lanes)),
        element=c_type(matrix.sums),
        total="uint32_t" if matrix.sums is I32 else "float",  # integers wrap
        sum="sums[l]" if lanes > 1 else "sums",
        x=c_type(matrix.activations),
        w=c_type(I32 if matrix.weights is U4 else matrix.weights),
        activation=_widened(f"x[l / {columns} * {depth} + order[k]]", matrix.activations),
        weight=nibble if matrix.weights is U4 else _widened(f"w[{place}]", matrix.weights),
    )


def _widened(element: str, dtype: DType) -> str:
    return _WIDENED.get(dtype, "(int32_t){}").format(element)
