"""Stage 3: the messages that are understood. A new message is one row."""

import re
from dataclasses import dataclass
from typing import Literal

from laggard.schema.exit_reasons import Reason

Meaning = Literal[
    # The parts of a Python traceback, apart from the exception itself.
    "traceback",
    "chained",
    "harmless_traceback",
    "cleanup_frame",
    # A process dies with `message`, perhaps on `node`. A `detail` is a later line of such a message.
    "fatal",
    "detail",
    # A process ended: `code` or `signal`, and any of `rank`, `local_rank`, `tasks`, `node`, `pid`.
    "exit",
    "summary_part",
    "summary_field",
    "launcher_kill",
    "oom_kill",
    # The scheduler ended the job, perhaps because of a `node`.
    "stop",
    "restart",
    "finished",
    "progress",
    # A collective timed out, or where a rank stands in a group.
    "watchdog",
    # The speaker waited in vain for the ranks `awaited`. It is `group_rank` in their group.
    "awaits",
    # The speaker's connection to the address `peer` failed, or its own port did.
    "link_error",
    "deduplicated",
    # Where ranks run.
    "communicator",
    "address",
    "world_size",
    # Lines that other readers take.
    "ras_report",
    "driver_message",
]


@dataclass(frozen=True)
class MessageRule:
    meaning: Meaning
    mark: str
    """Text that every such line holds. Lines without any rule's mark are passed over quickly."""
    pattern: re.Pattern[str]
    """What precedes its match is the line's prefix."""
    reason: Reason | None
    """Where the text does not state it."""


def _rule(meaning: Meaning, mark: str, pattern: str = "", reason: Reason | None = None) -> MessageRule:
    return MessageRule(meaning, mark, re.compile(pattern or re.escape(mark)), reason)


_N = r"\d{1,7}"
_RANKS = r"\d{1,7}(?:(?:, ?| |-)\d{1,7})*"
_HOST = r"[\w.\-]+"
_CODE = r"(?P<code>-?\d{1,3})\b"
_PID = r"(?P<pid>\d{1,9})"
_GROUP_TAG = rf"\[PG (?:ID \d+ PG GUID )?(?P<group>\w+) ?(?:\([^)]*\))? Rank (?P<group_rank>{_N})\]"
_SENTENCE_ENDS = r"""(?:[.!]*\s*$|[.!] | in | successfully)"""
_SRUN = rf"srun: error: (?P<node>{_HOST}): tasks? (?P<tasks>{_RANKS}): "

# Every rule that matches a line is applied, in this order.
# fmt: off
RULES = (
    # Python
    _rule("harmless_traceback", "Exception ignored"),
    _rule("harmless_traceback", "Exception in thread"),
    _rule("harmless_traceback", "Error in atexit"),
    _rule("harmless_traceback", "--- Logging error ---"),
    _rule("harmless_traceback", "Error waiting on exit barrier"),
    _rule("traceback", "Traceback (most recent call last)",
          r"(?P<inner>Original |(?=Traceback.{25} \(RANK ))?(?P<recorded>traceback : )?"
          r"Traceback \(most recent call last\)"),
    _rule("chained", "During handling of the above exception"),
    _rule("chained", "The above exception was the direct cause"),
    _rule("cleanup_frame", 'File "',
          r'File "[^"]*", line \d+, in (?:__del__|destroy_process_group|_exit_function|_run_finalizers'
          r"|_?(?:shutdown|teardown|cleanup|clean_up|finalize|atexit)\w*)"),
    _rule("fatal", "Fatal Python error", r"(?P<message>Fatal Python error: (?!Aborted).+)"),

    # C++ and CUDA
    _rule("fatal", "what():", r"what\(\): +(?P<message>\S.*)"),
    _rule("fatal", "terminated with exception: ", r"terminated with exception: (?P<message>\S.*)"),
    _rule("fatal", "Caught signal ", r"(?P<message>Caught signal (?:4|7|8|11) \(.+)"),
    _rule("fatal", "Memory access fault by GPU", r"(?P<message>Memory access fault by GPU.+)", "cuda"),
    _rule("fatal", "uncorrectable ",
          r"(?P<message>(?i:cuda) (?:runtime )?(?:error|failure).{0,60}"
          r"uncorrectable (?:ECC|NVLink) error.*)"),
    _rule("fatal", "GPU is lost", r"(?P<message>Unable to determine the device handle.{0,60}GPU is lost)"),

    # PyTorch's process groups
    _rule("watchdog", "Watchdog caught collective",
          rf"\[Rank (?P<group_rank>{_N})\] Watchdog caught collective operation timeout: WorkNCCL\("
          r"(?:SeqNum=(?P<seq>\d{1,18}), |(?=OpType))"
          r"(?:OpType=(?P<op>\w+),(?: NumelIn=(?P<elements>\d{1,18}),)?)?"),
    _rule("watchdog", "ast enqueued",
          rf"{_GROUP_TAG}(?P<why>.*?)[Ll]ast enqueued (?:NCCL )?work: (?P<entered>-?\d{{1,18}}),"
          r"(?: last started (?:NCCL )?work: -?\d+,)? "
          r"last completed (?:NCCL )?work: (?P<finished>-?\d{1,18})"),
    _rule("fatal", "watchdog got stuck",
          r"(?P<message>ProcessGroupNCCL's watchdog got stuck for \d+ seconds)"),
    _rule("fatal", "Heartbeat monitor timed out", r"(?P<message>Heartbeat monitor timed out)",
          "collective_timeout"),
    _rule("awaits", "but didn't join collective",
          rf"\[(?P<awaited>{_RANKS})\] finished collective #\d+, but didn't join collective #\d+"),
    _rule("awaits", "are the lagging ranks", rf"ranks \[(?P<awaited>{_RANKS})\] are the lagging ranks"),
    _rule("awaits", "ving ncclUniqueId",
          rf"\[(?P<group_rank>{_N})\] is setting up NCCL communicator and retr[ei]+ving ncclUniqueId from "
          r"\[(?P<awaited>0)\].{0,80}?key '\d+',.{0,60}?(?i:time(?:d )?out)"),
    _rule("awaits", "failed to pass monitoredBarrier",
          rf"(?:\[Rank (?P<group_rank>{_N})\]: )?"
          rf"Ranks? (?P<awaited>{_RANKS}) failed to pass monitoredBarrier"),
    _rule("awaits", "successfully reached monitoredBarrier",
          rf"Rank (?P<group_rank>{_N}) successfully reached monitoredBarrier, but received errors while "
          r"waiting .{0,30}rank (?P<awaited>0)"),
    _rule("world_size", "worker_count=", rf"\(world_size=(?P<size>{_N}), worker_count="),

    # NCCL
    _rule("communicator", " - Init COMPLETE",
          rf"(?<![\w.\-])(?P<node>{_HOST}):{_PID}:\d+ \[\d+\] NCCL INFO .*?comm \S+ rank (?P<rank>{_N}) "
          rf"nranks (?P<size>{_N}) cudaDev (?P<cuda>\d{{1,4}})(?: nvmlDev (?P<nvml>\d{{1,4}}))?"
          r"(?: busId (?P<bus>[0-9a-f]{1,12}))?"),
    _rule("address", "NCCL INFO Bootstrap",
          r"NCCL INFO Bootstrap ?: Using \S*?[\w.]:(?P<address>[\da-f.:]+)[<%]"),
    _rule("address", "; OOB ", r"NCCL INFO NET/IB ?: Using .*; OOB [\w.\-]+:(?P<address>[\da-f.:]+)[<%]"),
    _rule("link_error", "Got completion",
          r"NET/IB\w* ?: ?Got completion (?:from peer (?P<peer>[\w.:\-]+))?.*"),
    _rule("link_error", "Got async ",
          r"NET/IB ?: .{0,40}Got async .{0,20}event.{0,12}: (?:port|local cat).*"),
    _rule("link_error", "NET/OFI Request", r"NET/OFI Request \S+ completed with error.*"),
    _rule("detail", "Got completion", r"(?P<message>NET/IB\w* ?: ?Got completion.*)"),
    _rule("detail", "by remote peer", r"(?P<message>Connection closed by remote peer.*)"),
    _rule("detail", "ncclRemoteError", r"(?P<message>ncclRemoteError)"),
    _rule("detail", "Connection re", r"(?P<message>Connection re(?:fused|set by peer))"),
    _rule("detail", "Cuda failure", r"(?P<message>Cuda failure.*)"),
    _rule("detail", "shared memory", r"(?P<message>(?:Error while|failed to) \w+ (?:to )?shared memory.*)"),
    _rule("detail", "Duplicate GPU detected", r"(?P<message>Duplicate GPU detected.*)"),
    _rule("ras_report", "Communicators..."),
    _rule("ras_report", '"communicators"'),
    _rule("ras_report", "managed by process"),

    # The kernel
    _rule("driver_message", "NVRM: "),
    _rule("driver_message", ": SXid ("),

    # torchrun
    _rule("launcher_kill", "closing signal", rf"Sending process {_PID} closing signal"),
    _rule("exit", "failed (exitcode",
          rf"failed \(exitcode: {_CODE}\) local_rank: (?P<local_rank>\d{{1,4}})(?: \(pid: {_PID}\))?"),
    _rule("summary_part", "Failures:", r"(?<![\w])Failures:\s*$"),
    _rule("summary_part", "Root Cause (first", r"(?P<root>Root Cause) \(first observed failure\)"),
    _rule("summary_field", "  time      : ", r"  (?P<field>time) +: (?P<value>.*)"),
    _rule("summary_field", "  host      : ", r"  (?P<field>host) +: (?P<value>.*)"),
    _rule("summary_field", "  rank      : ", r"  (?P<field>rank) +: (?P<value>.*)"),
    _rule("summary_field", "  exitcode  : ", r"  (?P<field>exitcode) +: (?P<value>.*)"),
    _rule("restart", "will restart worker group",
          r"(?P<left>\d+)/\d+ attempts left; will restart worker group"),
    _rule("fatal", " death signal", r"(?P<message>Received \S+ death signal)", "terminated"),

    # Slurm
    _rule("stop", "Node failure on", r"srun: error: (?P<message>Node failure on (?P<node>[\w.\-\[\],]+))"),
    _rule("stop", " CANCELLED AT ",
          r"\*\*\* (?P<message>(?:JOB|STEP) (?P<job>\d{1,12})\S* (?:ON \S+ )?CANCELLED AT "
          r"(?!\S+ DUE TO TASK FAILURE)[^*]*)"),
    _rule("stop", "DUE TO NODE FAILURE",
          r"\*\*\* (?P<message>(?:JOB|STEP) (?P<job>\d{1,12})\S* ON \S+ "
          r"(?:FAILED|TERMINATED) [^*]*NODE FAIL\w+)"),
    _rule("stop", "Job step aborted", r"srun: (?P<message>Job step aborted)", "cancelled"),
    _rule("fatal", "Task launch for",
          rf"(?P<message>Task launch for \S+ failed on node (?P<node>{_HOST}): .*(?:onnection|timed out).*)",
          "network"),
    _rule("oom_kill", "Detected ", r"(?P<message>Detected \d+ oom.kill event)"),
    _rule("oom_kill", "Exceeded job memory limit", r"(?P<message>Exceeded job memory limit)"),
    _rule("exit", "srun: error: ", rf"{_SRUN}Exited with exit code {_CODE}"),
    _rule("exit", "srun: error: ",
          rf"{_SRUN}(?P<signal>Terminated|Killed|Segmentation|Aborted|Bus|Illegal|Floating)"),
    _rule("exit", "srun: error: ", rf"{_SRUN}Out Of Memory", "out_of_memory"),

    # Other schedulers and launchers
    _rule("stop", "PBS: job killed", r"PBS: job killed: walltime.*", "time_limit"),
    _rule("stop", "TERM_RUNLIMIT", r"TERM_RUNLIMIT.*", "time_limit"),
    _rule("exit", "exits with return code", rf"exits with return code = {_CODE}"),
    _rule("exit", "ssh exited with exit code", rf"(?P<node>{_HOST}): ssh exited with exit code {_CODE}"),
    _rule("world_size", "dist_world_size=", rf"dist_world_size=(?P<size>{_N})"),
    _rule("exit", "exited on signal",
          rf"process rank (?P<rank>{_N}) with PID \d+ on node (?P<node>{_HOST}) "
          r"exited on signal (?P<signal>\d\d?)"),
    _rule("exit", "Child process with PID", rf"Child process with PID {_PID} terminated with code {_CODE}"),
    _rule("exit", "ProcessExitedException",
          r"process (?P<spawned>\d{1,4}) terminated with "
          r"(?:signal (?P<signal>SIG\w+)|exit code (?P<code>\d{1,3}))"),
    _rule("exit", "-- Process ", r"-- Process (?P<spawned>\d{1,4}) terminated with the following error"),
    _rule("exit", "CalledProcessError",
          r"CalledProcessError: .*(?:died with <Signals\.(?P<signal>SIG\w+)|exit status (?P<code>\d{1,3}))"),
    _rule("exit", ": line ",
          rf": line \d+: +{_PID} (?P<signal>Killed|Segmentation|Aborted|Bus|Illegal|Floating)\b"),
    _rule("exit", "(core dumped)",
          r"(?P<signal>Segmentation|Aborted|Bus|Illegal|Floating)[a-z ]* \(core dumped"),
    _rule("oom_kill", "OOMKilled", r"(?P<message>OOMKilled)(?!\W+false)"),
    _rule("oom_kill", "Killed process ", rf"(?P<message>[Oo]ut of memory: Killed process {_PID})"),
    _rule("fatal", "has been marked dead",
          rf"(?P<message>address: (?P<node>{_HOST}) .{{0,200}}has been marked dead"
          r".{0,60}missed too many heartbeats)", "network"),
    _rule("deduplicated", "x across cluster]"),

    # Training frameworks
    _rule("world_size", "using world size: ", rf"using world size: (?P<size>{_N})"),
    _rule("world_size", "All distributed processes registered", rf"Starting with (?P<size>{_N}) processes"),
    _rule("world_size", "peer ranks", rf"\[Gloo\] Rank \d+ is connected to (?P<peers>{_N}) peer ranks"),
    _rule("progress", "loss", r"""loss['"]?(?: ?: ?|=)['"]?\d"""),
    _rule("finished", "train_runtime", r"""['"]train_runtime['"]: """),
    _rule("finished", "Training complete", rf"Training completed?{_SENTENCE_ENDS}"),
    _rule("finished", "Training finished", rf"Training finished{_SENTENCE_ENDS}"),
    _rule("finished", "after training is done"),
    _rule("finished", "`Trainer.fit` stopped"),
    _rule("finished", '"run_stop"', r'"key": "run_stop".*"status": "success"'),
    _rule("finished", "worker group successfully finished"),
    _rule("finished", "Local worker group finished", r"Local worker group finished \(\S*SUCCEEDED\)"),
    _rule("finished", "exits successfully", rf"Process {_PID} exits successfully"),
)
# fmt: on

EXCEPTION_MARKS = ("Error", "Exception", "Interrupt")
LOOKED_FOR = (
    "tracebacks, C++ aborts, NCCL and gloo timeouts, the verdict of Slurm, torchrun, DeepSpeed or mpirun, "
    "RAS reports, Xid errors and step times"
)
TURN_ON = (
    "Give standard error as well as standard output, from every node, and run with NCCL_DEBUG=INFO and "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1; `laggard.recorder` times each rank, and [[log_rules]] adds your "
    "own messages."
)
