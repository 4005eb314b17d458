"""From rows to a segment: spool, split into buckets, build a subtree for each."""
