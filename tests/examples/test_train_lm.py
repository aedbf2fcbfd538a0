import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import chex
import numpy as np
import pytest

train_lm = pytest.importorskip("examples.train_lm", exc_type=ImportError)
ocp = train_lm.ocp


@pytest.fixture
def create_command(tmp_path, monkeypatch):
    """Returns a function from a checkpoint directory name to a `train_lm.py` command."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # Two runs must give identical results, so they use the CPU. A GPU sums an embedding's
    # gradient in a nondeterministic order.
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [sys.executable, train_lm.__file__, "--steps", "100"]
    return lambda name: [*command, "--logdir", f"{name}_log", "--checkpoint-dir", name]


def restore_last_checkpoint(name):
    with ocp.CheckpointManager(Path(name).resolve()) as manager:
        return manager.restore(manager.latest_step(), args=ocp.args.StandardRestore())


@pytest.mark.examples
def test_demo_learns_and_resumes_to_the_same_result(create_command):
    output = subprocess.check_output(create_command("complete"), text=True)
    held_out, unigram = map(float, re.findall(r"\d\.\d+", output.splitlines()[0]))
    assert held_out < unigram - 0.5
    assert "clip/clipping_frequency" in output
    assert "grad/std_dev" in output
    events = next(Path("complete_log").glob("events*")).read_bytes()
    assert b"hyperparams/learning_rate" in events
    assert b"grad/head/kernel/norm" in events
    assert Path("complete_log/history.png").read_bytes().startswith(b"\x89PNG")

    with subprocess.Popen(create_command("killed")) as process:
        while process.poll() is None and not Path("killed/50").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    notice, resumed = subprocess.check_output(create_command("killed"), text=True).split(
        "\n", 1
    )
    assert notice.startswith("Resuming after step")
    assert resumed == output
    chex.assert_trees_all_equal(
        restore_last_checkpoint("killed"), restore_last_checkpoint("complete")
    )


def test_byte_order_mark_and_crlf_read_as_a_clean_file(tmp_path):
    text = "\n\n".join(f"Paragraph {i} of the café's\nmenu." for i in range(50))
    (tmp_path / "clean").write_text(text, "utf-8")
    (tmp_path / "windows").write_text(text, "utf-8-sig", newline="\r\n")
    np.testing.assert_equal(
        train_lm.load_rows(tmp_path / "windows"), train_lm.load_rows(tmp_path / "clean")
    )


@pytest.mark.examples
def test_bfloat16_needs_master_weights_or_rounding_to_match_float32():
    from benchmarks.half_precision import compute_held_out_losses

    losses = compute_held_out_losses(steps=300, rows=2)
    float32_loss = losses.pop("float32")
    assert losses.pop("bfloat16") > 1.05 * float32_loss
    assert list(losses.values()) == pytest.approx([float32_loss] * 2, rel=0.005)
