"""Runs the search kernels over segments: in order, in batches and on threads."""
