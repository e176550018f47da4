"""`./dev python -m benchmarks [NAME...]`. docs/performance.md gives the methods and the last figures."""

import argparse
import os
import time

from benchmarks import boot, latency, planner, queue_size, throughput, transfers

BENCHMARKS = {
    "throughput": throughput.warm_slots,
    "instant": throughput.instant_workers,
    "latency": latency.one_job,
    "boot": boot.first_jobs,
    "queue": queue_size.at_rest,
    "large": transfers.large_file,
    "small": transfers.small_files,
    "shared": transfers.shared_input,
    "scale": planner.at_scale,
    "bills": planner.bills,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Measures EC2E on the emulator.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--percent", type=int, default=100, help="of each stated size, for a quick look")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark called {unknown[0]}: choose from {', '.join(BENCHMARKS)}")
    if arguments.percent < 1:
        parser.error("--percent must be at least 1")
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}, sizes at {arguments.percent}%")
    for name in arguments.names or BENCHMARKS:
        began = time.monotonic()
        print(f"\n{name}", flush=True)
        for figure in BENCHMARKS[name](arguments.percent / 100):
            print(figure, flush=True)
        print(f"  ({time.monotonic() - began:.0f} s)")


main()
