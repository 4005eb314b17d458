"""`where`: from an expression or a bool array to the points that a search may find."""
