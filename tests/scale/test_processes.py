import socket
import subprocess
import sys

import jax
import pytest

from examples import train_distributed


def test_two_processes_equal_one_device():
    if not train_distributed.is_host_name_loopback():
        pytest.skip("Gloo would listen beyond loopback on this host.")
    command = [sys.executable, "-W", "error", train_distributed.__file__]
    lines = subprocess.check_output(command, text=True).splitlines()
    table = [line.split() for line in lines if line.startswith("  ") and "Gloo" not in line]
    expected = train_distributed.train_on_devices(jax.devices("cpu")[:1])
    # The model must have learned something: always predicting 0 gives a loss of 0.43.
    assert expected["loss"] < 0.3
    for process in (1, 2):
        metrics = {row[0]: float(row[process]) for row in table}
        assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_example_refuses_a_host_name_that_is_not_loopback(monkeypatch):
    addresses = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("192.0.2.1", 0))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: addresses)
    monkeypatch.delattr(socket, "create_server")
    with pytest.raises(SystemExit, match="must resolve to loopback only"):
        train_distributed.main()
