"""Reads one attempt for `compare`."""

from laggard.schema.queries import NotFoundError
from laggard.schema.records import from_plain
from laggard.schema.runs import StoredRun
from laggard.schema.time_use import PARTS
from laggard.schema.wording import listed
from laggard.store.database import Database

_MOST_STEPS = 20_000
_OF_ATTEMPT = "job = $job AND attempt = $attempt"


def find_run(store: Database, name: str) -> StoredRun:
    """`name` is `JOB` for its latest attempt with step times, or `JOB@ATTEMPT`."""
    known = store.query("SELECT DISTINCT job FROM jobs ORDER BY job")["job"].to_list()
    job, _, attempt = name.rpartition("@")
    if name in known:
        return read_run(store, name)
    if job in known and attempt.isdecimal() and len(attempt) < 10:
        return read_run(store, job, int(attempt))
    stored = f"those stored are {listed(known, 8)}" if known else "none is stored"
    raise NotFoundError(f"{name}: no such file, folder or stored job; {stored}")


def read_run(store: Database, job: str, attempt: int | None = None) -> StoredRun:
    sql = "SELECT DISTINCT attempt FROM step_times WHERE job = ? AND coalesce(phase, 'train') = 'train'"
    attempts = store.query(sql, [job])["attempt"].to_list()
    if not attempts or (attempt is not None and attempt not in attempts):
        which = f"job {job!r}" + ("" if attempt is None else f", attempt {attempt},")
        raise NotFoundError(
            f"{which} has no times of training steps: its logs hold none, or they have expired"
        )
    whose = {"job": job, "attempt": max(attempts) if attempt is None else attempt}

    def pairs(sql: str) -> dict[object, object]:
        return dict(store.query(sql.format(_OF_ATTEMPT), whose).rows())

    # Steps that release 1 stored have a duration and no parts.
    parts = ", ".join(f"{part}_ns" for part in PARTS if part != "other")
    sql = f"""
        SELECT {parts}, coalesce(other_ns, duration_ns) AS other_ns, tokens FROM step_times
        WHERE {_OF_ATTEMPT} AND coalesce(phase, 'train') = 'train' ORDER BY step DESC LIMIT {_MOST_STEPS}
    """
    steps = store.query(sql, whose).reverse()
    (size,) = store.rows(f"SELECT coalesce(max(ranks), 0) AS ranks FROM jobs WHERE {_OF_ATTEMPT}", whose)
    found = {
        "parts_ns": steps.drop("tokens").rows(),
        "tokens": steps["tokens"].median(),
        "own_ns": pairs("SELECT rank, own_ns FROM rank_means WHERE {} AND own_ns > 0"),
        "nodes": pairs("SELECT rank, node FROM placements WHERE {} AND node IS NOT NULL"),
        # Nodes may differ in a setting, and then all its values count.
        "settings": pairs(
            "SELECT name, string_agg(DISTINCT value, ' | ' ORDER BY value) FROM settings"
            " WHERE {} AND value IS NOT NULL GROUP BY name"
        ),
        "samples": pairs("SELECT function, samples FROM functions WHERE {} AND samples > 0"),
    }
    return from_plain(StoredRun, whose | size | found)
