"""One rule for each operation that a `TiledTensor` allows. Importing this package registers them all.

A rule returns a tiled tensor, or a plain one that is the same on every tile.
"""

from hpcpar.parallel.spatial.rules import dropout, norms, pointwise, reductions, shapes, windows

__all__ = ["dropout", "norms", "pointwise", "reductions", "shapes", "windows"]
