import argparse
import contextlib
import os
import resource
import sys
import tempfile
import unittest
from pathlib import Path

from bench import beside_peers, chart, chat, dashboard, features, gpu_time, replies, scale, variants
from bench.rig import Rig

NEEDS = "apt-get install wrk haproxy nginx-light libnginx-mod-http-lua lua-cjson redis-server"
WORKLOADS = {
    one.__name__.replace("_", "-"): one
    for module in (gpu_time, beside_peers, chat, replies, variants, features, scale, dashboard)
    for one in module.WORKLOADS
}


def main():
    parser = argparse.ArgumentParser("make bench ARGS=...")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="draw the chart, which needs its four workloads")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    os.sched_setaffinity(0, {1})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    results = {}
    with contextlib.ExitStack() as stack:
        # /tmp may be in memory, where fsync is free.
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
        rig = Rig(Path(folder), stack, options.seconds, options.rounds)
        for name in options.workloads or WORKLOADS:
            try:
                results[name] = WORKLOADS[name](rig)
            except unittest.SkipTest as missing:
                print(f"{name} is skipped: {missing} (see docs/performance.md)")
    if options.chart:
        chart.draw(results, options.chart)


if __name__ == "__main__":
    try:
        main()
    except unittest.SkipTest as missing:
        sys.exit(f"{missing}; on Debian: {NEEDS}")
