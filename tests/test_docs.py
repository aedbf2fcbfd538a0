"""Runs the code blocks of the README and of every page in `docs/`."""

import re
from pathlib import Path

import pytest

import optax_ext as ox

ROOT = Path(__file__).parents[1]
# Maps a word to an optional module. A documentation page whose code contains the word is
# skipped if the module is not installed.
OPTIONAL_MODULES = {
    "equinox": "equinox",
    "flax": "flax.nnx",
    "linen": "flax.nnx",
    "orbax": "orbax.checkpoint",
    "plot": "matplotlib",
    "tensorboardX": "tensorboardX",
}


def read_code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def run_page(page):
    """Runs the Python blocks of `page` in order, and returns the names that they define."""
    namespace = {"__name__": __name__}
    for index, block in enumerate(read_code_blocks(page), 1):
        exec(compile(block, f"{page.name}, block {index}", "exec"), namespace)
    return namespace


PAGES = list(
    filter(read_code_blocks, [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run(page):
    code = "".join(read_code_blocks(page))
    for word, module in OPTIONAL_MODULES.items():
        if word in code:
            pytest.importorskip(module, exc_type=ImportError)
    run_page(page)


def test_documented_schedule_record_loads():
    (text,) = read_code_blocks(ROOT / "docs/schedules.md", "json")
    record = ox.ScheduleRecord.from_json(text)
    assert record == ox.ScheduleRecord(ox.linear(0.0, 1.0, 100) * 1e-3, step=3)
