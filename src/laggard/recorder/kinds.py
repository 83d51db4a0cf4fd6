"""What a group is for, from the name that Megatron or a DeviceMesh gave it."""

import re

_MEGATRON = {
    "tp": r"(EXPERT_)?TENSOR_(MODEL_)?PARALLEL_GROUP",
    "cp": r"(HIERARCHICAL_)?CONTEXT_PARALLEL_GROUP",
    "ep": r"EXPERT_MODEL_PARALLEL_GROUP",
    "dp": r"(INT(RA|ER)_PARTIAL_)?(EXPERT_)?DATA_PARALLEL_GROUP",
    "pp": r"PIPELINE_MODEL_PARALLEL_GROUP",
}
_MESH_WORDS = {
    "tp": ("tp", "etp", "tensor"),
    "cp": ("cp", "context"),
    "ep": ("ep", "expert"),
    "dp": ("dp", "ddp", "fsdp", "efsdp", "hsdp", "data", "batch", "replicate", "shard"),
    "pp": ("pp", "pipe", "pipeline", "stage"),
}


def kind_of(description: str) -> str | None:
    """None for a name that is unknown, or that spans several kinds as `MODEL_PARALLEL_GROUP` does."""
    if "_GROUP" in description:
        return next((kind for kind, name in _MEGATRON.items() if re.match(name, description)), None)
    words = re.findall("[a-z]+", description.lower())
    kinds = {kind for kind, names in _MESH_WORDS.items() if any(word in names for word in words)}
    # Gradients are reduced over the data and context dimensions together.
    if kinds == {"dp", "cp"}:
        return "dp"
    return kinds.pop() if len(kinds) == 1 else None
