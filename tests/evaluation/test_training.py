import json
import shutil

import numpy as np
import polars as pl
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

import laggard
from laggard.detectors.model import DEFAULT_PATH, UNTRAINED, Model, expit, load_model
from laggard.detectors.slow_rank import counters
from laggard.evaluation.training import enough_to_fit, fit, trees_of
from tests.stored.released import RELEASE_1


def log_odds(model, features):
    return model.log_odds({name: np.array([value]) for name, value in features.items()})[0]


def test_the_written_trees_predict_what_scikit_learn_does():
    rng = np.random.default_rng(0)
    table = rng.integers(0, 20, (500, 3)) / 4
    boosted = HistGradientBoostingClassifier(max_iter=20).fit(
        table, table[:, 0] * table[:, 1] > rng.normal(5, 2, 500)
    )
    names = ["margin", "z", "duty"]
    model = Model("written", {}, 0.5, {}, trees=trees_of(boosted, names))
    ours = model.log_odds(dict(zip(names, table.T, strict=True)))
    assert ours == pytest.approx(boosted.decision_function(table), abs=0.005)


def test_a_fit_gives_calibrated_probabilities():
    rng = np.random.default_rng(0)
    margins = rng.uniform(-1, 0.5, 6000)
    others = (*counters.FEATURES, "input", "input_elsewhere")
    examples = pl.DataFrame(
        {
            "margin": margins,
            "label": np.where(rng.random(margins.size) < expit(6 * margins), "fault", "noise"),
        }
    ).with_columns(
        run=(pl.int_range(pl.len()) % 20).cast(pl.String),
        node=pl.int_range(pl.len()).cast(pl.String),
        cause=pl.lit(None, pl.String),
        **dict.fromkeys(others, 0.0),
    )
    assert enough_to_fit(examples)
    assert not enough_to_fit(examples.filter(run="0"))
    said = expit(fit(examples, UNTRAINED).log_odds({"margin": np.array([-0.3, 0, 0.3])}))
    assert said == pytest.approx([0.142, 0.5, 0.858], abs=0.07)


def test_a_format_1_model_moves_the_shipped_one_as_it_had_moved_its_own(tmp_path):
    shipped, unchanged = load_model(None), load_model(RELEASE_1 / "model.json")
    assert (unchanged.name, unchanged.trees, unchanged.alarm) == ("default-1", shipped.trees, {})
    fields = json.loads((RELEASE_1 / "model.json").read_text()) | {"threshold": 0.99}
    fields["alarm"]["chronic"] -= 2
    (tmp_path / "strict.json").write_text(json.dumps(fields))
    chronic = {"margin": 0.2, "chronic": 1}
    moved = log_odds(load_model(tmp_path / "strict.json"), chronic) - log_odds(shipped, chronic)
    assert moved == pytest.approx(-2 - np.log(99 / 9), abs=0.001)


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
    assert log_odds(load_model(tmp_path / "next.json"), seen) < log_odds(load_model(None), seen)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "upgrade Laggard"),
        ({"trees": ["z<=1 0.5"]}, "tree 0: a branch has no leaf"),
        ({"trees": ["1", "nan"]}, "tree 1: nan is not finite"),
        ({"threshold": 2}, "between 0 and 1"),
        ({"alarm": "x"}, "alarm:"),
    ],
)
def test_a_bad_model_file_is_refused_by_name(change, message, tmp_path):
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(DEFAULT_PATH.read_text()) | change))
    with pytest.raises(laggard.LaggardError, match=f"model.json: .*{message}"):
        load_model(path)
