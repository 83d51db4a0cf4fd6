import polars as pl
import pytest

from laggard.ingest.readers.dcgm import parse_scrape
from laggard.ingest.readers.nvidia_smi import parse_query
from tests.ingest.helper import EPOCH_NS, job_tables, read, write

READINGS = "temperature_c", "sm_clock_mhz", "power_w", "utilization"
NOON_NS = 1_758_628_800 * 10**9


def metric(name, value, time_ms="", host='hostname="gpu-07",'):
    return (
        f'DCGM_FI_DEV_{name}{{gpu="2",{host}pci_bus_id="00000000:9B:00.0",x="a}} \\" b"}} {value} {time_ms}\n'
    )


def test_real_dcgm_scrapes(real_data):
    gpus = read(real_data / "dcgm")[0]["gpus"]
    h100 = gpus.filter(node="gpu-node-1")
    assert h100["gpu"].to_list() == list(range(8))
    assert h100.select(READINGS).row(0) == (30, None, 113.611, 0)
    assert gpus.filter(node="i-030791dc5a37cd257").select(READINGS).rows() == [(31, 210, 16.365, 0)] * 2


def test_real_nvidia_smi_captures(real_data):
    gpus = read(real_data / "nvidia-smi")[0]["gpus"]
    assert gpus.select(*READINGS, "throttle_reasons", "ecc_errors").rows() == [
        (41, 345, 69.85, 0, 0x1, 0),
        (59, 1980, 631.95, 1, 0, 0),
    ]
    assert gpus["time_ns"][1] == 1_784_016_773_353_000_000


@pytest.mark.parametrize("value", [0x7FFFFFF0, 0x7FFFFFFFFFFFFFF2, 140737488355328.0, "NaN"])
def test_dcgm_no_value_is_missing(value):
    lines = [metric("BOARD_POWER_WATTS", value, host=""), metric("GPU_UTIL", 97, host="")]
    rows = parse_scrape(lines, "here", 5)
    assert rows.select("node", "time_ns", "power_w", "utilization").rows() == [("here", 5, None, 0.97)]


@pytest.mark.parametrize("timed", [True, False])
def test_an_xid_gauge_that_keeps_its_value_is_one_event(tmp_path, timed):
    codes = [0, 79, 79, 0x7FFFFFF0, 79, 48]
    text = "".join(metric("XID_ERRORS", code, 1000 + n if timed else "") for n, code in enumerate(codes))
    (tmp_path / "metrics").write_text(text)
    assert read(tmp_path)[0]["gpus"]["xid"].to_list() == [0, 79, None, None, None, 48]


def test_nvidia_smi_without_units_or_an_index_and_with_its_header_repeated():
    header = "uuid, temperature.gpu, power.draw [W], clocks_throttle_reasons.active"
    lines = [header, "b, 81, [N/A], 0x0000000000000020", "a, N/A, 70.5, [Not Supported]", header, "b, 82"]
    rows, unreadable = parse_query(["\n".join(lines) + "\n"], "here")
    assert rows.select("gpu", "temperature_c", "power_w", "throttle_reasons").rows() == [
        (0, 81, None, 0x20),
        (1, None, 70.5, None),
    ]
    assert [(problem.reason, line) for problem, line in unreadable] == [
        ("the line has 2 values for 4 columns", 5)
    ]


def test_nvidia_smi_output_named_like_a_table_joins_the_job_on_its_node(tmp_path):
    write(tmp_path / "ranks.csv", pl.DataFrame({"job": "llm", "rank": [0, 1], "node": ["gpu-1", "gpu-12"]}))
    (tmp_path / "gpus-gpu-12.csv").write_text("index, temperature.gpu\n3, 80\n")
    assert read(tmp_path)[0]["gpus"].select("job", "node", "gpu").rows() == [("llm", "gpu-12", 3)]


@pytest.mark.parametrize(
    ("prefix", "time_ns"),
    [
        ("2025-09-23T14:00:00+0200 gpu-07.example.org kernel:", NOON_NS),
        ("Sep 23 12:00:00 gpu-07 kernel: [81.5]", NOON_NS),
        ("[Tue Sep 23 12:00:00 2025]", NOON_NS),
        ("gpu-07: [ 8100.123456]", EPOCH_NS),
    ],
)
def test_an_xid_line_is_tied_to_its_node_gpu_and_time(tmp_path, prefix, time_ns):
    write(tmp_path / "events.csv", job_tables()["events"])
    write(tmp_path / "ranks.csv", pl.DataFrame({"job": "llm", "rank": [0, 1], "node": ["gpu-07", "gpu-08"]}))
    (tmp_path / "metrics").write_text(metric("GPU_TEMP", 40, 1))
    (tmp_path / "dmesg_gpu-07.txt").write_text(
        f"usb 1-1: new device\n{prefix} NVRM: Xid (PCI:0000:9b:00): 119, pid=1, name=python, Timeout\n"
        f"{prefix} NVRM: Xid (0000:1a:00): 79, GPU has fallen off the bus.\n"
    )
    errors = read(tmp_path)[0]["gpus"].drop_nulls("xid")
    assert errors.select("job", "node", "gpu", "xid").rows() == [
        ("llm", "gpu-07", None, 79),
        ("llm", "gpu-07", 2, 119),
    ]
    assert errors["time_ns"][1] == time_ns
