"""Reads an index where it lies, at a URL. Nothing here imports fsspec until a request is due."""
