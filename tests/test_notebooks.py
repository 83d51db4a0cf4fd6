import re

import nbformat
import pytest
from nbclient import NotebookClient

import laggard
from tests.support import ROOT

SHOWS = {
    "1-compare-detectors": ["FNR by hand", "nvidia-style-tuned"],
    "2-one-incident": ["GPU 2 of node5 (rank 42)", "thermal"],
    "3-your-own-detector-and-logs": ["gpu-3", "ThreeStrikes"],
    "4-managed-against-unmanaged": ["quarantined", "finished", "last_over_healthy"],
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_on_the_public_names_alone(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    code = "\n".join(cell.source for cell in cells)
    assert set(re.findall(r"\blaggard\.(\w+)", code)) <= set(laggard.__all__)
    assert not any(cell.outputs for cell in cells)
    for cell in cells:
        cell.source = re.sub(r"^JOBS = \d+", "JOBS = 2", cell.source, flags=re.MULTILINE)

    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    shown = str([cell.outputs for cell in cells])
    assert [text for text in SHOWS[path.stem] if text not in shown] == []
