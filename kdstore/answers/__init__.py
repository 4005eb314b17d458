"""Answers about neighbourhoods, which are worked out inside the search, and returned or stored."""
