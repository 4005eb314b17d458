"""Builds segments and searches them: chunks, batches and threads, around the kernels."""
