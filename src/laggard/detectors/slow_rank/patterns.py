"""How well a candidate fits each known habit, from 0 to 1. Trees learn such products only slowly."""

from collections.abc import Mapping

import numpy as np

from laggard.detectors.stats.arrays import Floats


def _ramp(values: Floats, zero_at: float, one_at: float) -> Floats:
    return np.clip((values - zero_at) / (one_at - zero_at), 0, 1)


def patterns(features: Mapping[str, Floats]) -> dict[str, Floats]:
    """The `like_` features, and what is left of the evidence once the best of them is allowed for."""
    excess = 0.1 * np.exp(features["excess"])
    span, slow_span = 16 * np.exp(features["span"]), 16 * np.exp(features["slow_span"])
    moderate = _ramp(excess, 0.03, 0.06) * _ramp(excess, 0.45, 0.33)
    inside = [
        np.where(features[f"has_{name}"], features[name], 1) for name in ("replica_near", "replica_far")
    ]
    replica_shaped = _ramp(np.minimum.reduce([*inside, 1 - features["neighbours"]]), 0.2, 0.6)
    host_wide = _ramp(features["over_host"], 0.8, 0.4)
    alone_at_an_end = features["end_rank"] * _ramp(features["whole_node"], 0.7, 0.3)
    may_be_input = np.maximum.reduce(
        [_ramp(features["input"], 0.2, 0.6), features["inferred"], features["host_time"]]
    )
    in_a_block = np.maximum(features["beside"].clip(0, 1), features["touches_end"]) * host_wide

    habits = {
        "like_documents": replica_shaped * moderate * _ramp(np.minimum(span, 1.3 * slow_span), 30, 21),
        "like_a_burst": _ramp(slow_span, 9, 6) * _ramp(excess, 0.45, 0.33),
        "like_a_chore": alone_at_an_end * _ramp(excess, 0.04, 0.07) * _ramp(excess, 0.33, 0.24),
        "like_a_schedule": alone_at_an_end
        * np.maximum(_ramp(features["duty"], 0.9, 0.6), _ramp(span, 24, 16)),
        "like_storage": may_be_input * host_wide * _ramp(slow_span, 42, 31),
        "like_a_stage": (1 - features["knows_roles"]) * features["chronic"] * in_a_block,
        "like_a_slow_bin": features["chronic"] * _ramp(excess, 0.1, 0.06),
    }
    likeliest = np.maximum.reduce(list(habits.values()))
    z = np.minimum(features["z"], features["scatter_z"] + 0.5)
    return habits | {
        "like_any": likeliest,
        "like_documents_before": replica_shaped * features["precedents"],
        "unexplained_z": (1 - likeliest) * (z + 1).clip(0) * _ramp(features["own_rise"], 0.2, 0.7),
        "replica_shaped": replica_shaped,
        "moderate": moderate,
    }
