"""NCCL's RAS reports."""
