import json
import shutil

import numpy as np
import pytest

import laggard
from laggard.detectors.model import DEFAULT_PATH, UNTRAINED, load_model
from laggard.evaluation.training import Example, enough_to_fit, fit, learn


def features(**given):
    return dict.fromkeys(load_model(None).alarm.keys() - {"bias"}, 0.0) | given


def test_a_fit_gives_calibrated_probabilities():
    rng = np.random.default_rng(0)
    margins = rng.uniform(-1, 0.5, 3000)
    slow = rng.random(margins.size) < 1 / (1 + np.exp(-6 * margins))
    examples = [
        Example(f"job{i % 20}", features(margin=m), s)
        for i, (m, s) in enumerate(zip(margins, slow, strict=True))
    ]
    assert enough_to_fit(examples)
    assert not enough_to_fit([example for example in examples if example.run == "job0"])
    model = fit(examples, UNTRAINED)
    said = [model.probability(features(margin=margin)) for margin in (-0.3, 0, 0.3)]
    assert said == pytest.approx([0.142, 0.5, 0.858], abs=0.04)


def test_labels_move_the_model_and_one_cannot_undo_it():
    base, doubtful, plain = load_model(None), features(margin=0.1, height=1), features(margin=0.5, height=2.3)
    once, often = (learn([Example("job", doubtful, False)] * times, base) for times in (1, 100))
    assert often.probability(doubtful) < 0.5 < once.probability(doubtful) < base.probability(doubtful)
    assert once.probability(plain) > base.threshold


def test_a_trained_model_is_a_new_version_that_replay_uses(labelled, cli, tmp_path):
    ran = cli("train", labelled, "--out", tmp_path / "ours.json", "--json")
    assert ran.json["slow"] >= 1
    (finding,) = (
        laggard.replay(labelled, model=tmp_path / "ours.json").findings.filter(kind="rank_slow").to_dicts()
    )
    assert (finding["nodes"], finding["model"]) == (["node3"], ran.json["model"])

    other = shutil.copytree(labelled, tmp_path / "other")
    (other / "truth.jsonl").write_text("")
    before = (tmp_path / "ours.json").read_bytes()
    refused = cli("train", other, "--out", tmp_path / "ours.json")
    assert (refused.status, "a model is never changed" in refused.err) == (2, True)
    assert (tmp_path / "ours.json").read_bytes() == before


def test_an_operators_order_becomes_the_next_model(labelled, cli, tmp_path):
    db = tmp_path / "results.duckdb"
    seen = json.loads(laggard.replay(labelled, db=db).node_scores.filter(node="node3")["features"][0])
    assert "nothing to learn from" in cli("train", "--db", db, "--out", tmp_path / "next.json").err
    assert cli("node", "label", "node3", "--healthy", "--reason", "a test load", "--db", db).status == 0
    assert cli("train", "--db", db, "--out", tmp_path / "next.json", "--json").json["healthy"] == 1
    assert load_model(tmp_path / "next.json").log_odds(seen) < load_model(None).log_odds(seen)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "upgrade Laggard"), ({"threshold": 2}, "between 0 and 1"), ({"alarm": "x"}, "alarm:")],
)
def test_a_bad_model_file_is_refused_by_name(change, message, tmp_path):
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(DEFAULT_PATH.read_text()) | change))
    with pytest.raises(laggard.LaggardError, match=f"model.json: .*{message}"):
        load_model(path)
