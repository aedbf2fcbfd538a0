"""Prints the time, temporary memory and compile time of optax_ext and of each baseline."""

import argparse
import functools
import os
import re
import sys
from pathlib import Path

import jax
import optax
from tabulate import tabulate
from tqdm import tqdm

from benchmarks import (
    chart,
    graphs,
    interfaces,
    padding,
    recommender,
    schedules,
    segments,
    sparse,
    steps,
    transformations,
)
from benchmarks.harness import format_row, measure_cases
from benchmarks.trees import Tree

WORKLOADS = {
    "padding": padding.make_cases,
    "padding-distilgpt2": padding.make_distilgpt2_cases,
    **{
        name: functools.partial(transformations.make_cases, Tree(name))
        for name in ("tree", "small", "tiny", "huge", "stacked", "odd", "wide", "large")
    },
    "bfloat16": functools.partial(transformations.make_cases, Tree("tree", "bfloat16")),
    "steps": functools.partial(steps.make_cases, steps.Model(512, 4, 8192, 2, 64)),
    "small-steps": functools.partial(steps.make_cases, steps.Model(64, 2, 256, 16, 64)),
    "precision": functools.partial(
        transformations.make_precision_cases, Tree("tree", "float16")
    ),
    "options": transformations.make_option_cases,
    "interfaces": interfaces.make_cases,
    "schedules": schedules.make_cases,
    "bags": segments.make_cases,
    "bag-shapes": segments.make_shape_cases,
    "graphs": graphs.make_cases,
    "sparse": sparse.make_cases,
    "recommender": recommender.make_cases,
}
QUICK_WORKLOADS = ["steps", "tree", "schedules", "bags", "sparse"]
# On a CPU, these workloads run only if they are named on the command line.
LARGE_WORKLOADS = ["padding-distilgpt2", "wide", "large"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument(
        "--quick", action="store_true", help=f"run only {', '.join(QUICK_WORKLOADS)}"
    )
    parser.add_argument(
        "--only", default="", help="a regular expression for the case or baseline name"
    )
    parser.add_argument("--rounds", type=int, default=7, help="the number of timed runs")
    parser.add_argument("--chart", type=Path, help="save a chart of the speed-ups here")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(WORKLOADS)}")
    return args


def main() -> None:
    # By default JAX reserves most of a GPU's memory, which leaves too little for the
    # PyTorch baselines.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    args = parse_arguments()
    excluded = LARGE_WORKLOADS if jax.default_backend() == "cpu" else []
    defaults = (
        QUICK_WORKLOADS if args.quick else [x for x in WORKLOADS if x not in excluded]
    )

    print(
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}, optax {optax.__version__}"
    )
    results = {}
    for workload in args.workloads or defaults:
        cases = [
            case
            for case in WORKLOADS[workload]()
            if re.search(args.only, f"{case.name} {case.baseline.name}")
        ]
        measurements = measure_cases(cases, args.rounds)
        results[workload] = list(
            tqdm(measurements, workload, len(cases), leave=False, disable=None)
        )
        rows = list(map(format_row, results[workload]))
        print(f"\n{workload} (pairs are optax_ext / baseline)\n")
        print(tabulate(rows, "keys", tablefmt="github", disable_numparse=True), flush=True)
    if args.chart:
        chart.save_chart(results, args.chart)
    if not all(x.results_match for workload in results.values() for x in workload):
        sys.exit("Some results differ from their baseline's. See the Note column.")


if __name__ == "__main__":
    main()
