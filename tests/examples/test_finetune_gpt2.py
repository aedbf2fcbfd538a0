import json
import re
import signal
import subprocess
import sys
import time

import chex
import jax
import numpy as np
import optax
import pytest

finetune = pytest.importorskip("examples.finetune_gpt2", exc_type=ImportError)
gpt2 = pytest.importorskip("tests.examples.gpt2", exc_type=ImportError)
nnx, ocp = finetune.nnx, finetune.ocp
pytestmark = pytest.mark.examples

THROUGHPUT_LINE = r"Tokens a second: \d+ packed, \d+ padded .*\n"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Returns the command line that fine-tunes a small model on two CPU devices.

    It also writes the files "text" and "data". The test must append `--text` or `--data`.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    gpt2.save_small_model(tmp_path, eos_token_id=255)
    (tmp_path / "text").write_text("A café is open. " * 100, "utf-8-sig")
    records = [{"prompt": f"{i}:", "completion": " open" * (1 + i % 5)} for i in range(50)]
    (tmp_path / "data").write_text("\n".join(map(json.dumps, records)))
    options = "--model . --steps 60 --save-every 20 --learning-rate 0.02"
    return [sys.executable, finetune.__file__, *options.split()]


def assert_perplexity_halved(output):
    before, after = map(float, re.findall(r"perplexity \w+: (.*)", output))
    assert after < before / 2


def restore_last_checkpoint(output_directory):
    (directory,) = output_directory.glob("checkpoints-*")
    with ocp.CheckpointManager(directory) as manager:
        assert manager.all_steps() == [60]
        return manager.restore(60, args=ocp.args.StandardRestore())


def test_killed_run_resumes_to_the_same_result(command, tmp_path):
    """Compares the output of a killed and resumed run with that of an uninterrupted run.

    Only the uninterrupted run measures throughput, so this also checks that the measurement
    does not change the rest of the output.
    """
    command += ["--data", "data"]
    expected = subprocess.check_output([*command, "--output", "complete"], text=True)
    expected, throughput_line_count = re.subn(THROUGHPUT_LINE, "", expected)
    assert throughput_line_count == 1
    assert_perplexity_halved(expected)
    assert (tmp_path / "complete/history.png").exists()

    command += ["--output", "killed", "--timed-steps", "0"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any(tmp_path.glob("killed/*/20")):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = subprocess.check_output(command, text=True)
    assert re.subn(r"Resuming after step [24]0\n", "", resumed) == (expected, 1)
    chex.assert_trees_all_equal(
        restore_last_checkpoint(tmp_path / "killed"),
        restore_last_checkpoint(tmp_path / "complete"),
    )


def test_lora_in_float16_learns_a_text(command):
    options = "--text text --length 16 --dtype float16 --lora-rank 4 --micro-batch 2"
    command += [*options.split(), "--timed-steps", "0"]
    assert_perplexity_halved(subprocess.check_output(command, text=True))


def test_packed_and_padded_steps_match_separate_examples(tmp_path):
    """Compares the packed and padded steps with a NumPy loss of each example on its own.

    The optimizer is SGD, so comparing the new parameters also compares the gradients.
    """
    gpt2.save_small_model(tmp_path)
    rng = np.random.default_rng(0)
    examples = [
        finetune.Example(rng.integers(256, size=size).tolist(), max(size // 3, 1))
        for size in [2, 17, 5, 9, 3, 4, 12, 6]
    ]
    token_losses = []
    for tokens, context_length in examples:
        logits = gpt2.compute_numpy_logits(tmp_path, tokens[:-1])
        losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens[1:]]
        token_losses.extend(losses[context_length - 1 :])

    batch, new_params = finetune.gpt2_data.pad_examples(examples, 16), []
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], "data")):
        for packed in True, False:
            model = finetune.gpt2_model.load_model(tmp_path, "float32")
            perplexity = finetune.compute_perplexity(model, batch)
            state = nnx.Dict(
                model=model,
                optimizer=finetune.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param),
                average=nnx.data(optax.tree.zeros_like(nnx.state(model))),
            )
            loss = finetune.train_step(state, batch, micro_batch_size=2, packed=packed)
            np.testing.assert_allclose(
                [loss, np.log(perplexity)], np.mean(token_losses), 1e-5
            )
            new_params.append(nnx.to_pure_dict(nnx.state(model)))
    chex.assert_trees_all_close(*new_params, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data data --length 8", "data, line 2: the example needs 12 positions"),
        ("--data text", "text, line 1: invalid JSON"),
        ("--data empty", "Expected at least 2 examples in the data, got 0"),
        ("--text missing", "No such file"),
        ("--data data --text text", "not allowed with argument --data"),
        ("--length 33", "n_positions of 32, got 33"),
        ("--steps 0", "--steps must be at least 1, got 0"),
        ("--learning-rate 0", "--learning-rate must be positive"),
        ("--micro-batch 3 --batch-size 8", "must be a multiple of --micro-batch 3"),
    ],
)
def test_invalid_input_exits_with_a_message(
    command, tmp_path, monkeypatch, capsys, options, message
):
    (tmp_path / "empty").touch()
    monkeypatch.setattr("sys.argv", [*command[1:], *options.split()])
    with pytest.raises(SystemExit):
        finetune.main()
    assert message in capsys.readouterr().err
