import csv
import importlib
import io
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import optax_ext as ox
from tests.helpers import scan_updates

pytest.importorskip("matplotlib", exc_type=ImportError)
plot = importlib.import_module("optax_ext.plot")

NAN = np.nan


def get_panels(figure):
    return {panel.get_title("left"): panel for panel in figure.axes}


def get_curves(figure):
    return [panel.lines[0].get_ydata() for panel in figure.axes]


def get_points(panel, label):
    (artist,) = (a for a in [*panel.lines, *panel.collections] if a.get_label() == label)
    return artist.get_xydata() if artist in panel.lines else artist.get_offsets()


@pytest.fixture(scope="module")
def records():
    """Returns the metrics after each of 16 micro-batches, with 2 per optimizer step.

    Step 4 is clipped, step 6 is skipped, and one micro-batch of step 8 has a NaN gradient.
    """
    sgd = optax.inject_hyperparams(optax.sgd)(ox.linear(0.0, 1.0, 10))
    guarded = ox.skip_spikes(optax.chain(ox.clip_by_adaptive_norm(), sgd))
    tx = ox.accumulate(optax.chain(ox.collect_statistics(per_leaf=True), guarded), 2)
    grads = np.repeat([1, 1, 1, 3, 1, 50, 1, 1.0], 2)
    grads[-2] = NAN
    columns = jax.jit(lambda g: scan_updates(tx, {"w": g}, ox.metrics)[1])(grads)
    columns = jax.device_get(columns)
    return [{key: column[i] for key, column in columns.items()} for i in range(16)]


def test_children_of_a_product_have_separate_panels():
    rate = ox.linear(0.0, 1.0, 2) * optax.linear_schedule(4.0, 0.0, 4)
    figure = plot.schedule(rate, 4)
    assert_allclose(
        get_curves(figure), [[0, 1.5, 2, 1, 0], [0, 0.5, 1, 1, 1], [4, 3, 2, 1, 0]]
    )
    assert "└ linear(initial=0, final=1, steps=2)" in get_panels(figure)
    assert len(plot.schedule(rate, 4, children=False).axes) == 1


@pytest.mark.parametrize(
    ("parent", "expected"),
    [
        (lambda s: ox.sequence([9.0, s], [2]), [NAN, NAN, 0, 1, 2]),
        (lambda s: ox.repeat(s, 2, mirror=True, decay_rate=0.5), [0, 1, 2, 1, 0]),
        (lambda s: ox.shift(ox.cooldown(s, 3, 1), 1), [1, 2, 3, NAN, NAN]),
    ],
)
def test_child_is_drawn_at_the_counts_of_its_parent(parent, expected):
    assert_allclose(
        get_curves(plot.schedule(parent(ox.linear(0.0, 8.0, 8)), 4))[-1], expected
    )


def test_on_weight_is_drawn_over_weight():
    (panel,) = plot.schedule(ox.on_weight(ox.linear(0.0, 1.0, 1e12)), 1e12).axes
    assert panel.get_xlabel() == "weight"
    assert_allclose(panel.lines[0].get_xydata()[-1], [1e12, 1])


def test_history_of_micro_batches(records):
    figure = plot.history(records)
    panels = get_panels(figure)
    assert list(panels) == [
        "Norm and threshold: skip",
        "Norm and threshold: clip",
        "Counts so far",
        "Norm by leaf: grad",
        "Window size",
        "Learning rate",
    ]
    clip = panels["Norm and threshold: clip"]
    assert_allclose(get_points(clip, "clipped"), [[4, 3]])
    assert_allclose(get_points(panels["Norm and threshold: skip"], "skipped"), [[6, 50]])
    assert_allclose(get_points(clip, "threshold")[[1, 7], 1], [1, 1.75])
    assert get_points(panels["Counts so far"], "accumulate/nonfinite_steps")[-1, 1] == 1
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    # A figure without a manager is not registered with pyplot, so it can be
    # garbage-collected.
    assert figure.canvas.manager is None


def test_steps_between_records_are_counted_and_not_marked(records):
    sampled = [
        {key: jnp.asarray(x) for key, x in record.items() if key.startswith("clip/")}
        for record in records[1::4]
    ]
    clip, counts = plot.history(sampled).axes
    assert not clip.collections
    assert_allclose(
        get_points(counts, "clip/clipped_steps"), [[1, 0], [3, 0], [5, 1], [6, 1]]
    )


def test_hundreds_of_leaves_are_drawn_as_a_heat_map():
    norms = [0, NAN, *range(2, 300)]
    leaves = {f"grad/blocks/{i}/norm": norm for i, norm in enumerate(norms)}
    overall = {"grad/measured_at": 0, "grad/norm": 1.0}
    figure = plot.history([overall | leaves, overall, overall | leaves], steps=[0, 5, 10])
    panel = get_panels(figure)["Norm by leaf: grad"]
    (mesh,) = panel.collections
    assert_allclose(mesh.get_array()[2:], np.c_[norms, norms][2:], rtol=2e-3)
    colors = mesh.to_rgba(mesh.get_array())[:3, 0]
    assert_allclose(colors[:2], [mesh.cmap.get_under(), mesh.cmap.get_bad()])
    assert len(panel.get_yticks()) <= 40
    assert_allclose(
        get_points(get_panels(figure)["Norm"], "grad"), [[0, 1], [5, 1], [10, 1]]
    )


def read_as_csv(records):
    file = io.StringIO()
    writer = csv.DictWriter(file, sorted(set().union(*records)))
    writer.writeheader()
    writer.writerows(records)
    return csv.DictReader(io.StringIO(file.getvalue()))


def read_as_json(records):
    keys = set().union(*records)
    table = [{key: record.get(key) for key in keys} for record in records]
    return json.loads(json.dumps(table, default=float))


@pytest.mark.parametrize("read", [list, read_as_csv, read_as_json])
@pytest.mark.parametrize("index", [0, 8])
def test_evaluation_record_changes_neither_steps_nor_markers(records, read, index):
    logged = [*records[:index], {"eval_loss": 0.5}, *records[index:]]
    actual, expected = (
        get_panels(plot.history(read(logged))),
        get_panels(plot.history(records)),
    )
    assert list(actual) == list(expected)
    assert actual["Learning rate"].get_xlabel() == "step"
    for title, panel in expected.items():
        for artist in [*panel.lines, *panel.collections]:
            points = [get_points(x, artist.get_label()) for x in (actual[title], panel)]
            assert_allclose(*(x[~np.isnan(x[:, 1])] for x in points), rtol=1e-6)


@pytest.mark.parametrize("missing", [None, "", " "])
def test_missing_value_leaves_a_gap(missing):
    (panel,) = plot.history([{"loss": x} for x in ["3", missing, 1.0]]).axes
    assert_allclose(get_points(panel, "loss"), [[0, 3], [1, NAN], [2, 1]])


def test_spaces_around_csv_cells_are_ignored():
    (panel,) = plot.history(csv.DictReader(["epoch, loss", "1, 0.5"])).axes
    assert_allclose(get_points(panel, "loss"), [[0, 0.5]])


def test_values_between_gaps_get_markers():
    (panel,) = plot.history([{"loss": x} for x in [1.0, None] * 50]).axes
    assert panel.lines[0].get_markevery() == [True, False] * 50


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.schedule(1.0, 0), "steps must be a whole number"),
        (lambda: plot.schedule("cosine", 5), "schedule must be a finite number"),
        (lambda: plot.schedule(lambda n: 1 if n else 0, 5), "traced count"),
        (lambda: plot.history([]), "non-empty list"),
        (lambda: plot.history({"loss": [1.0]}), "got dict"),
        (lambda: plot.history([{"accuracy": 1.0}]), "nothing to draw"),
        (lambda: plot.history([{"loss": np.ones(2)}]), "'loss' must be a scalar"),
        (lambda: plot.history([{"loss": "0,5"}]), r"got '0,5' in records\[0\]"),
        (lambda: plot.history([{"loss": "1", None: ["2"]}]), "more cells than the header"),
        (lambda: plot.history([{"loss": 1.0}], steps=[1, 2]), "each of the 1 records"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_matplotlib_is_optional():
    code = "import sys, optax_ext; assert 'matplotlib' not in sys.modules; "
    code += "sys.modules['matplotlib'] = None; import optax_ext.plot"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "optax-ext[plot]" in result.stderr


def test_clipped_steps_are_marked_when_counts_are_reset_after_each_record():
    tx, logged = ox.clip_by_adaptive_norm(1.0), []
    state = tx.init(jnp.zeros(()))
    for norm in [5.0, 0.5, 7.0]:
        _, state = tx.update(jnp.array(norm), state)
        logged.append(ox.fetch_metrics(state))
        state = ox.reset_clipping_stats(state)
    clip = plot.history(logged, steps=[1, 2, 3]).axes[0]
    assert_allclose(get_points(clip, "clipped"), [[1, 5], [3, 7]])
