"""Times the main benchmark cases on a GPU, and prints a Markdown table row by row.

All cases are first compiled in parallel processes. The processes then time their cases one
at a time, most important first, and each exits afterwards to release its GPU memory. The
exit status is 1 if a row failed, differed from its baseline, or missed the deadline.
"""

import argparse
import importlib.util
import itertools
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator

import jax
import optax

from benchmarks.gpu_report.cases import SECTIONS, get_section_cases
from benchmarks.gpu_report.worker import describe_failure, run_worker, uses_pytorch

COLUMNS = [
    "Section",
    "Case",
    "Baseline",
    "optax_ext, ms",
    "Baseline, ms",
    "Speed-up",
    "Temporaries, MB",
    "Compile, s",
    "Note",
]
# Autotuning runs candidate kernels on the GPU during compilation. Parallel processes would
# disturb each other's measurements and could exhaust the memory. Without autotuning, matrix
# products are left to cuBLAS, which selects its kernels by heuristics.
NO_AUTOTUNING_FLAGS = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
# Both timeouts are fractions of `--deadline`. After the compile timeout, timing starts even
# if some workers are still compiling. The row timeout limits the measurement of one case.
COMPILE_TIMEOUT_FRACTION, ROW_TIMEOUT_FRACTION = 0.4, 0.2


class Worker:
    """Starts and controls a subprocess that compiles and times some benchmark cases.

    `section` names a section of the report, and `indices` selects cases from that section.
    """

    def __init__(self, section: str, indices: list[int], args: argparse.Namespace) -> None:
        self.section = section
        self.cases = [get_section_cases(section, args.tiny)[index] for index in indices]
        # JAX never returns GPU memory to the driver, so JAX gets a smaller fraction of the
        # memory in a worker that also runs PyTorch. Both fractions leave memory for the
        # CUDA contexts of the other workers.
        memory_fraction = "0.45" if uses_pytorch(self.cases[0]) else "0.8"
        os.environ["XLA_CLIENT_MEM_FRACTION"] = memory_fraction
        # JAX raises an error if both XLA_CLIENT_MEM_FRACTION and this older variable are
        # set.
        os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        worker_args = child_connection, section, indices, args.tiny, args.rounds
        self.process = context.Process(target=run_worker, args=worker_args, daemon=True)
        self.process.start()
        # Close the parent's handle to the child's end of the pipe. Otherwise
        # `self.connection.recv` would block instead of raising EOFError when the child
        # dies.
        child_connection.close()

    def wait_until(self, deadline: float) -> bool:
        """Returns whether the process has sent a message or exited by `deadline`."""
        return self.connection.poll(max(0.0, deadline - time.monotonic()))

    def read_message(self, deadline: float) -> dict[str, str]:
        if time.monotonic() >= deadline or not self.wait_until(deadline):
            raise TimeoutError
        return self.connection.recv()

    def iter_rows(self, deadline: float, row_timeout: float) -> Iterator[dict[str, str]]:
        """Tells the subprocess to time its cases, and yields a table row for each case.

        If `deadline` passes, one case exceeds `row_timeout` seconds, or the subprocess
        dies, the remaining rows are marked as failed. The subprocess is ended afterwards.
        """
        labels = [
            {"Section": self.section, "Case": case.name, "Baseline": case.baseline.name}
            for case in self.cases
        ]
        try:
            self.read_message(deadline)
            self.connection.send("start")
            while labels:
                cells = self.read_message(min(deadline, time.monotonic() + row_timeout))
                yield labels.pop(0) | cells
        except TimeoutError:
            yield from (row | {"Note": "FAILED: timeout"} for row in labels)
        except (EOFError, ConnectionError):
            self.process.join()
            note = f"FAILED: the worker exited with status {self.process.exitcode}"
            yield from (row | {"Note": note} for row in labels)
        finally:
            self.process.kill()
            self.process.join()


def start_workers(args: argparse.Namespace) -> tuple[list[Worker], list[dict[str, str]]]:
    """Starts the worker processes for all sections of the report.

    Each section gets up to two workers: one for its cases with a JAX baseline, and one for
    its cases with a PyTorch baseline.

    Returns:
        The workers, and a failure row for each section whose cases could not be created.
    """
    workers, failure_rows = [], []
    has_pytorch = importlib.util.find_spec("torch") is not None
    if not has_pytorch:
        print("PyTorch is not installed, so its rows are omitted.")
    for section in SECTIONS:
        try:
            cases = get_section_cases(section, args.tiny)
        except Exception as error:
            failure_rows.append({"Section": section, "Note": describe_failure(error)})
            continue
        for is_pytorch in (False, True) if has_pytorch else (False,):
            indices = [
                index
                for index, case in enumerate(cases)
                if uses_pytorch(case) == is_pytorch
                and re.search(args.only, f"{section} {case.name} {case.baseline.name}")
            ]
            if indices:
                workers.append(Worker(section, indices, args))
    return workers, failure_rows


def print_cells(cells: Iterable[str]) -> None:
    print("|", " | ".join(cell.replace("|", "\\|") for cell in cells), "|", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help="a regular expression for the section, case or baseline"
    )
    parser.add_argument(
        "--deadline", type=float, default=450, help="stop after this many seconds"
    )
    parser.add_argument("--rounds", type=int, default=5, help="the number of timed runs")
    parser.add_argument(
        "--autotune",
        action="store_true",
        help="keep XLA's autotuning on; use it with --only, for one section at a time",
    )
    parser.add_argument(
        "--tiny", action="store_true", help="use tiny sizes, to test the report on a CPU"
    )
    return parser.parse_args()


def main() -> None:
    start_time, args = time.monotonic(), parse_arguments()
    if jax.default_backend() == "cpu" and not args.tiny:
        sys.exit("JAX found no GPU. Pass --tiny to test the report on a CPU.")
    # The worker processes inherit the environment variables that are set here.
    if not args.autotune:
        os.environ["XLA_FLAGS"] = f"{NO_AUTOTUNING_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    if args.tiny:
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
    print(
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}, "
        f"optax {optax.__version__}, autotuning {'on' if args.autotune else 'off'}. "
        "Pairs are optax_ext / baseline.",
        flush=True,
    )
    workers, failure_rows = start_workers(args)
    if not workers and not failure_rows:
        sys.exit(f"No case matches --only {args.only!r}.")

    compile_deadline = start_time + COMPILE_TIMEOUT_FRACTION * args.deadline
    for worker in workers:
        worker.wait_until(compile_deadline)
    # Workers that are still compiling at `compile_deadline` are moved to the end. The sort
    # is stable, so the others keep their order.
    workers.sort(key=lambda worker: not worker.wait_until(compile_deadline))
    print(f"Timing starts after {time.monotonic() - start_time:.0f} s.\n")

    print_cells(COLUMNS)
    print_cells("---" for _ in COLUMNS)
    deadline, row_timeout = start_time + args.deadline, ROW_TIMEOUT_FRACTION * args.deadline
    failure_count = 0
    for row in itertools.chain(
        failure_rows, *(worker.iter_rows(deadline, row_timeout) for worker in workers)
    ):
        print_cells(row.get(column, "") for column in COLUMNS)
        failure_count += row.get("Note", "").startswith("FAILED")
    seconds = time.monotonic() - start_time
    print(f"\nFinished after {seconds:.0f} s. Failed rows: {failure_count}.")
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
