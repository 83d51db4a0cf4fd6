"""Xid errors, which NVIDIA's driver writes to the kernel log."""

import re

from laggard.files.input_file import InputFile
from laggard.ingest.merge.sink import RowSink
from laggard.ingest.readers import Claim, Reader
from laggard.ingest.readers.common.node_names import known_spelling, node_in_path, pci_slot
from laggard.ingest.readers.common.timestamps import dated_ns, syslog_ns

_MARK = "NVRM: Xid ("
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?(?P<bus>[0-9A-Fa-f:.]{4,20})\): (?P<code>\d{1,5})\b")
# syslog and journalctl name the host before "kernel:"; pdsh and clush put it first.
_HOST = re.compile(
    r"\d(?:Z|\]|) (?P<syslog>[A-Za-z][\w.\-]*) kernel:|^(?P<fanned>(?!kernel:)[A-Za-z][\w.\-]*): "
)


def _read(sources: list[InputFile], out: RowSink) -> None:
    nodes, job_ns = out.nodes(), out.latest_ns()

    def read_log(source: InputFile) -> None:
        path_node = node_in_path(source, nodes)
        rows: dict[str, list[object]] = {"node": [], "gpu": [], "time_ns": [], "xid": []}
        for line in (line for chunk in source.chunks() if _MARK in chunk for line in chunk.split("\n")):
            if not (found := _XID.search(line)):
                continue
            prefix = line[: found.start()][:200]
            host = _HOST.search(prefix)
            node = known_spelling(host["syslog"] or host["fanned"], nodes) if host else path_node
            if node is None:
                out.note("A kernel log does not say which node it is from; name each file after its node.")
                node = source.path.name.partition(".")[0]
            if (gpu := out.gpu_at_slot.get((node, pci_slot(found["bus"])))) is None:
                out.note(
                    "An Xid line names its GPU by PCI address only; add that node's "
                    "`nvidia-smi --query-gpu=index,pci.bus_id,temperature.gpu --format=csv` for the index."
                )
            if not (time_ns := dated_ns(prefix) or (job_ns and syslog_ns(prefix, job_ns))):
                out.note("An Xid line has no date; save the kernel log with `journalctl -k -o short-iso`.")
                time_ns = len(rows["xid"])
            for values, value in zip(rows.values(), (node, gpu, time_ns, int(found["code"])), strict=True):
                values.append(value)
        out.emit(source, "gpus", rows)

    list(out.each(sources, read_log))


READER = Reader(lambda source: source.holds(_MARK), _read, Claim.LINES, turn=4)
