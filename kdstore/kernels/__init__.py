"""Compiled loops on plain arrays. Nothing outside this package imports numba.

Callers use two modules, neither of which imports numba: `calls`, with a typed function for each kernel, and
`arguments`, with the tuples that those take. The others hold the mathematics, and are read only to compile.
"""
