"""GPU and NIC counters, and the faults that they show."""
