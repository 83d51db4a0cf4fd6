import pytest

SMALLEST = '[fabric]\nkind = "clos"\nleaves = 4\nspines = 4\nnodes_per_leaf = 4\nlink_gbps = 400\n'


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into a fresh working folder that has `fabric.toml`, and a ring of flows in `flows.csv`."""
    monkeypatch.chdir(tmp_path)

    def file(name, *lines):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return name

    file("fabric.toml", SMALLEST)
    file("flows.csv", "src,dst,bytes", *(f"node{n},node{(n + 4) % 16},1000000000" for n in range(16)))
    return file
