"""`laggard agent`: runs on each node, ships its files, and samples its GPUs and NICs."""
