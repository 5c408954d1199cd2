"""The jagged layer. It rewrites each op on a jagged batch into dense ops and a few segment ops.

A batch means its rows: an op gives what the dense op gives on each of them. Autograd and the
compiler see only dense tensors. A capture runs the layer on stand-ins, and a fallback runs it on
real nested tensors.
"""

from pliant._jagged import construct, fallback, indexing, products, reductions, shapes, tokenwise

__all__ = ["construct", "fallback", "indexing", "products", "reductions", "shapes", "tokenwise"]
