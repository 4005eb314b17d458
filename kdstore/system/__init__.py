"""What kdstore asks of the operating system: files, locks, signals, threads and limits. Knows nothing of indexes."""
