"""The offline report."""

from pathlib import Path

from laggard.schema.errors import LaggardError
from laggard.service.client import server_for
from laggard.service.web import page
from laggard.service.web.view_data import ViewData
from laggard.store import Store


def write_report(out: Path, db: Path, url: str | None = None, emulated: bool = False) -> None:
    if out.suffix == ".duckdb" or (out.exists() and db.exists() and out.samefile(db)):
        raise LaggardError(f"--out {out}: that names a database; give a file such as report.html")
    if server := server_for(db, url):
        text = server.document("/web/report")["html"]
    else:
        with Store.open(db, read_only=True) as store:
            text = page.report(ViewData(store), emulated)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, encoding="utf-8", newline="\n")
