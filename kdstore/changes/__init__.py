"""Everything that writes: a build, a transaction of appends, deletes and updates, and a merge."""
