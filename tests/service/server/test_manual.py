"""The manual lists every route and metric, and no others."""

import re

from laggard.service.context import Service
from laggard.service.http import app, metrics
from laggard.store import Store
from tests.support import ROOT

MANUAL = (ROOT / "docs" / "http.md").read_text()


def test_every_route(tmp_path):
    with Store.open(tmp_path / "db.duckdb") as store:
        paths = app.create_app(Service(store)).openapi()["paths"]
    served = {(method.upper(), re.sub(r"\{\w+\}", "*", path)) for path in paths for method in paths[path]}
    listed = re.findall(r"`(GET|POST|PUT|PATCH|DELETE) (/[^`?]*)", MANUAL)
    assert {(method, re.sub(r"[A-Z]+$", "*", path)) for method, path in listed} == served


def test_every_metric(tmp_path):
    with Store.open(tmp_path / "db.duckdb") as store:
        text = bytes(metrics.metrics(Service(store)).body).decode()
    assert set(re.findall(r"`(laggard_\w+)", MANUAL)) == set(re.findall(r"# TYPE (\w+)", text))
