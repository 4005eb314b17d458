"""SciPy's k-d tree classes, answered by an index. Only sparse matrices need SciPy itself."""

from kdstore.scipy.trees import KDTree, cKDTree

__all__ = ["KDTree", "cKDTree"]
