"""Gives the columns that arrive the types that they are stored in, without changing a value."""
