"""Small helpers that every layer shares: messages, names, plain arguments, and numpy to Arrow."""
