import json
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_ext as ox
from tests.helpers import run_updates

# This file has version 1 of the schedule format. Every release must be able to load it, so
# never edit it.
VERSION_1 = Path(__file__).parents[1] / "data/record_v1.json"
EVERY_KIND = ox.sequence(
    [
        ox.linear(0.0, 1.0, 100) * ox.cosine(3e-4, 1e-5, 1000) * 0.1,
        ox.repeat(ox.polynomial(1e-3, 0.0, 50, 0.5), 50, mirror=True, decay_rate=0.9),
        ox.shift(
            ox.compose(ox.noam(2.0), ox.exponential(1e-3, 0.999), reduction="mean"), 7
        ),
        ox.cooldown(
            ox.step_decay(1e-3, 30) + ox.warmup_stable_decay(1e-3, 1, 2, 3), 40, 60
        ),
    ],
    [1000, 2000, 3000],
)
VERSION_2 = VERSION_1.with_name("record_v2.json")
SHAPED = ox.cooldown(
    ox.warmup_stable_decay(1e-3, 10, 20, 30, shape="cosine"), 40, 9, shape="1-sqrt"
)

values = st.floats(-1e3, 1e3)
rates, lengths, periods = st.floats(0, 1), st.integers(0, 10**12), st.integers(1, 10**4)
curves = st.sampled_from(["linear", "cosine", "1-sqrt"])
shapes = st.one_of(
    st.builds(ox.constant, values),
    st.builds(ox.linear, values, values, lengths),
    st.builds(ox.cosine, values, values, periods),
    st.builds(ox.polynomial, values, values, periods, st.floats(0.1, 5)),
    st.builds(ox.exponential, values, rates),
    st.builds(ox.step_decay, values, periods, rates),
    st.builds(ox.noam, values, periods, periods),
    st.builds(
        ox.warmup_stable_decay,
        values,
        periods,
        lengths,
        periods,
        final=values,
        shape=curves,
    ),
)


def create_combinator_strategy(schedules):
    children = schedules | values
    child_lists = st.lists(children, min_size=1, max_size=3)
    reductions = st.sampled_from(["prod", "sum", "mean", "min", "max"])
    return st.one_of(
        st.builds(lambda xs, r: ox.compose(*xs, reduction=r), child_lists, reductions),
        st.builds(
            lambda xs, n: ox.sequence(xs, range(n, n * len(xs), n)), child_lists, periods
        ),
        st.builds(ox.repeat, children, periods, mirror=st.booleans(), decay_rate=rates),
        st.builds(ox.shift, children, st.integers(-100, 10**6)),
        st.builds(ox.cooldown, children, periods, periods, final=values, shape=curves),
    )


@settings(max_examples=200)
@given(st.recursive(shapes, create_combinator_strategy, max_leaves=10), lengths)
def test_json_pickle_and_repr_round_trip(schedule, step):
    record = ox.ScheduleRecord.from_json(ox.ScheduleRecord(schedule, step).to_json())
    counts = np.array([0, 1, 17, 5000, step])
    assert record.step == step
    for copy in (
        record.schedule,
        pickle.loads(pickle.dumps(schedule)),
        eval(repr(schedule), dict(vars(ox))),
    ):
        assert copy == schedule
        assert hash(copy) == hash(schedule)
        np.testing.assert_array_equal(copy(counts), schedule(counts))


def test_schedules_are_frozen_and_differ_by_kind():
    assert ox.linear(0, 1, 5) == ox.linear(np.float32(0), 1.0, 5.0) != ox.cosine(0, 1, 5)
    with pytest.raises(AttributeError):
        ox.linear(0, 1, 5).steps = 6


def test_version_1_loads():
    assert ox.ScheduleRecord.from_json(VERSION_1.read_bytes()) == ox.ScheduleRecord(
        EVERY_KIND, 1500
    )


def test_version_2_loads():
    assert ox.ScheduleRecord.from_json(VERSION_2.read_bytes()) == ox.ScheduleRecord(
        SHAPED, 45
    )


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(": 1000\n", ": 1e3\n").replace("1500", "1500.0"),
        lambda text: json.dumps(json.loads(text, parse_int=float), sort_keys=True),
    ],
)
def test_reformatted_record_loads_unchanged(reformat):
    text = VERSION_1.read_text()
    assert reformat(text) != text
    assert repr(ox.ScheduleRecord.from_json(reformat(text))) == repr(
        ox.ScheduleRecord.from_json(text)
    )


COSINE = r"schedule\.schedules\[0\]\.schedules\[1\]"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"cosine"', '"cosin"', COSINE + r"\.kind is 'cosin'.* Did you mean 'cosine'"),
        ('"cosine"', '"os.system"', COSINE + r"\.kind is 'os.system'"),
        ('"cosine"', "[]", COSINE + r"\.kind is \[\]"),
        ('"kind": "cosine",', "", COSINE + r"\.kind is missing"),
        ('"initial": 0.0003', '"inital": 0.0003', COSINE + r"\.inital is not a field"),
        ('"initial": 0.0003,', "", COSINE + r"\.initial is missing"),
        ("0.0003", '"0.0003"', COSINE + r"\.initial must be a finite number"),
        ("0.0003", "NaN", COSINE + r"\.initial must be a finite number"),
        ("0.0003", "true", COSINE + r"\.initial must be a finite number"),
        ("0.0003", '1, "initial": 2', COSINE + r"\.initial is given twice"),
        ('"steps": 1000', '"steps": 10.5', COSINE + r"\.steps must be a whole number"),
        ('"mirror": true', '"mirror": 1', r"schedule\.schedules\[1\]\.mirror must be"),
        ("2000", "20", r"schedule\.boundaries are absolute counts"),
        ('"version": 1', '"version": 3, "new": 0', "version is 3"),
        ('"version": 1', '"version": 2', r"schedule\..*\.shape is missing"),
        ('"version": 1,', "", "version is missing"),
        ("1500", "-1", "step must be"),
        ("1500", "1500,", "not valid JSON: .* line 3"),
    ],
)
def test_errors_name_the_path_of_the_invalid_field(old, new, message):
    with pytest.raises(ValueError, match=message):
        ox.ScheduleRecord.from_json(VERSION_1.read_text().replace(old, new))


@pytest.mark.parametrize("depth", [101, 100_000])
@pytest.mark.parametrize(
    ("opening", "closing"), [('{"kind":"shift","steps":1,"schedule":', "}"), ("[[", "]]")]
)
def test_deep_nesting_raises(depth, opening, closing):
    text = f'{{"version":1,"step":0,"schedule":{opening * depth}1{closing * depth}}}'
    with pytest.raises(ValueError, match="limit of 100"):
        ox.ScheduleRecord.from_json(text)


def test_record_at_the_depth_limit_loads_and_runs():
    schedule = ox.constant(1.0)
    for _ in range(99):
        schedule = ox.compose(schedule, 1, reduction="sum")
    loaded = ox.ScheduleRecord.from_json(ox.ScheduleRecord(schedule, 0).to_json()).schedule
    assert loaded == schedule == pickle.loads(pickle.dumps(schedule))
    assert loaded(3) == jax.jit(loaded)(3) == 100
    with pytest.raises(ValueError, match="limit of 100"):
        ox.ScheduleRecord(ox.shift(schedule, 1), 0).to_json()


def test_plain_function_raises_with_its_path():
    schedule = ox.shift(ox.constant(1) * optax.constant_schedule(1.0), 3)
    with pytest.raises(
        ValueError, match=r"schedule\.schedule\.schedules\[1\] cannot be recorded"
    ):
        ox.ScheduleRecord(schedule, 0).to_json()


class delayed(ox.Schedule, kind="test_delayed"):
    schedule: ox.Schedule
    by: int

    def __call__(self, count):
        return (count >= self.by) * self.schedule(count)


def test_user_defined_schedule_round_trips():
    schedule = 2 * delayed(ox.linear(0, 1, 10), by=5)
    text = ox.ScheduleRecord(schedule, 0).to_json()
    assert ox.ScheduleRecord.from_json(text).schedule == schedule
    np.testing.assert_allclose(jax.jit(schedule)(np.array([4, 5])), [0, 1])
    with pytest.raises(ValueError, match=r"schedules\[1\]\.by must be a whole number"):
        ox.ScheduleRecord.from_json(text.replace('"by": 5', '"by": "5"'))
    with pytest.raises(ValueError, match="'linear' already names"):
        type("custom", (ox.Schedule,), {}, kind="linear")
    with pytest.raises(ValueError, match="custom has no kind"):
        ox.ScheduleRecord(type("custom", (ox.linear,), {})(0, 1, 2), 0).to_json()


RESUME_SCRIPT = """
import pathlib, pickle, sys
import numpy as np, optax, optax_ext as ox
from tests.helpers import run_updates

directory = pathlib.Path(sys.argv[1])
record = ox.ScheduleRecord.from_json((directory / "schedule.json").read_bytes())
state = pickle.loads((directory / "state").read_bytes())
restored, _ = run_updates(optax.sgd(record.schedule), [1.0] * 2000, state=state)
shifted, _ = run_updates(optax.sgd(ox.shift(record.schedule, record.step)), [1.0] * 2000)
np.save(directory / "rates.npy", [restored, shifted])
"""


@pytest.mark.optimized
def test_new_process_resumes_with_the_same_rates(tmp_path):
    tx = optax.sgd(EVERY_KIND)
    _, state = run_updates(tx, [1.0] * 1500)
    record = ox.ScheduleRecord(EVERY_KIND, optax.tree.get(state, "count"))
    (tmp_path / "schedule.json").write_text(record.to_json())
    (tmp_path / "state").write_bytes(pickle.dumps(state))
    subprocess.run(
        [sys.executable, "-c", RESUME_SCRIPT, tmp_path],
        check=True,
        cwd=Path(__file__).parents[2],
    )
    uninterrupted = run_updates(tx, [1.0] * 3500)[0][1500:]
    np.testing.assert_array_equal(np.load(tmp_path / "rates.npy"), [uninterrupted] * 2)


class table(ox.Schedule, kind="test_table"):
    values: tuple[float, ...]


def test_record_that_would_not_load_raises_on_save():
    with pytest.raises(ValueError, match="tuples rather than lists"):
        ox.ScheduleRecord(table([1.0])).to_json()
    with pytest.raises(ValueError, match=r"schedule\.values\[1\] must be a finite number"):
        ox.ScheduleRecord(table((1.0, "2"))).to_json()
    with pytest.raises(ValueError, match="field named kind"):
        type("custom", (ox.Schedule,), {"__annotations__": {"kind": str}})


@pytest.mark.parametrize(
    ("replaced", "length"),
    [("step", 10**6), ("linear", 10**6), ("0.5", 10**6), ("step", 10**7)],
)
def test_huge_string_gives_a_short_error_message(length, replaced):
    text = (
        ox.ScheduleRecord(ox.linear(0.5, 1.0, 9))
        .to_json()
        .replace(f'"{replaced}"', replaced)
    )
    text = text.replace(replaced, f'"{"x" * length}"', 1)
    with pytest.raises(ValueError, match="xxx" if length < 10**7 else "limit") as caught:
        ox.ScheduleRecord.from_json(text)
    assert len(str(caught.value)) < 1000
