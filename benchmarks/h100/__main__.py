"""Compiles each benchmark case for H100 GPUs, and prints a table of estimated costs.

The programs are not run. The compile time is measured, and the other columns are counted
from the compiled program. Memory traffic limits the speed of a large model. Kernel launches
and host synchronizations limit the speed of a small model.
"""

import argparse
import re

import jax
from tabulate import tabulate
from tqdm import tqdm

from benchmarks.h100.cases import WORKLOADS
from benchmarks.h100.compiler import measure_for_h100
from benchmarks.harness import BenchmarkCase

CELL_FORMATS = {
    "Memory traffic": "{0.memory_traffic:.2f}",
    "Kernels": "{0.kernel_count}",
    "Host syncs": "{0.host_sync_count}",
    "Communication": "{0.communication:.2f}",
    "Temporaries, MB": "{0.temporary_mb:.0f}",
    "Compile, s": "{0.compile_seconds:.1f}",
}


def measure_row(case: BenchmarkCase, device_count: int) -> dict[str, str]:
    pair = []
    for baseline in (False, True):
        # Clear the caches, so that the compile time does not depend on what was traced
        # earlier.
        jax.clear_caches()
        pair.append(measure_for_h100(case, device_count, baseline))
    cells = {name: " / ".join(map(x.format, pair)) for name, x in CELL_FORMATS.items()}
    return {"Case": case.name, "Baseline": case.baseline.name, **cells}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--only", default="", help="a regular expression for the case name")
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 8], choices=[1, 8])
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(WORKLOADS)}")
    jax.config.update("jax_platforms", "cpu")
    print(f"Compiled for H100s with jax {jax.__version__}. Pairs are optax_ext / baseline.")
    for device_count in args.devices:
        for workload in args.workloads or WORKLOADS:
            cases = [x for x in WORKLOADS[workload]() if re.search(args.only, x.name)]
            progress = tqdm(cases, workload, leave=False, disable=None)
            if rows := [measure_row(case, device_count) for case in progress]:
                table = tabulate(rows, "keys", tablefmt="github", disable_numparse=True)
                print(f"\n{workload}, on {device_count} x H100\n\n{table}", flush=True)


if __name__ == "__main__":
    main()
