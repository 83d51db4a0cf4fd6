"""Finish times from SimGrid. Debian's Python runs this file: cases in on standard input, times out, as JSON.

SimGrid allows one simulation per process, so the cases run side by side, each on links of its own.
"""

import json
import sys
import time
from collections import defaultdict

import simgrid

SETTINGS = ["model:CM02", "crosstraffic:0", "TCP-gamma:0"]


def main():
    cases = json.load(sys.stdin)
    options = [f"--cfg=network/{setting}" for setting in SETTINGS]
    options += ["--cfg=maxmin/precision:1e-9", "--cfg=surf/precision:1e-12", "--log=root.thres:error"]
    engine = simgrid.Engine(["simgrid", *options])
    zone = simgrid.NetZone.create_full_zone("all")
    side = 1 + int(sum(len(case["sizes"]) for case in cases) ** 0.5)
    hosts = [zone.create_host(f"host{number}", 1e9).seal() for number in range(2 * side)]
    by_start = defaultdict(list)
    count = 0
    for index, case in enumerate(cases):
        links = [
            zone.create_link(f"link{index}-{number}", speed).set_latency(0).seal()
            for number, speed in enumerate(case["capacity"])
        ]
        for row, size, start in zip(case["links"], case["sizes"], case["starts"], strict=True):
            # A route belongs to a pair of hosts, so each flow has a pair to itself.
            src, dst = hosts[count // side], hosts[side + count % side]
            route = [simgrid.LinkInRoute(links[link]) for link in row if link >= 0]
            zone.add_route(src.netpoint, dst.netpoint, None, None, route, False)
            by_start[start].append((count, src, dst, int(size)))
            count += 1
    zone.seal()
    ends = [None] * count

    def send_all():
        sent = []
        for start in sorted(by_start):
            simgrid.this_actor.sleep_until(start)
            sent += [
                (flow, simgrid.Comm.sendto_async(*ends_and_size)) for flow, *ends_and_size in by_start[start]
            ]
        for flow, comm in sent:
            comm.wait()
            ends[flow] = comm.finish_time

    simgrid.Actor.create("sender", hosts[0], send_all)
    began = time.process_time()
    engine.run()
    json.dump({"ends": ends, "cpu_seconds": time.process_time() - began}, sys.stdout)


if __name__ == "__main__":
    main()
