"""A file for each kind of request. Each checks its arguments once, plans the search, and makes the result."""
