"""Statistics over arrays of steps by ranks, with no knowledge of findings."""
