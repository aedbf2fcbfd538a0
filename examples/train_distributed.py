"""Trains one model in two processes of two CPU devices each, on the loopback interface.

On a cluster, start one process on each host. In each process, call
`jax.distributed.initialize()` and then `train_on_devices(jax.devices())`.
"""

import functools
import ipaddress
import multiprocessing
import socket
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ext as ox

PROCESS_COUNT, STEP_COUNT, MICRO_BATCH_COUNT, BATCH_SIZE, WIDTH = 2, 10, 2, 64, 16
LOOPBACK_ADDRESS = "127.0.0.1"

Params = dict[str, jax.Array]
Batch = dict[str, jax.Array]
TrainFn = Callable[[Sequence[jax.Device]], dict[str, float]]

tx = ox.stabilize_optimizer(optax.adamw(0.03))


def compute_mean_loss(params: Params, batch: Batch) -> jax.Array:
    x = batch["x"]
    errors = jnp.tanh(x @ params["up"]) @ params["down"] - jnp.sin(x[:, 0])
    return jnp.mean(errors**2, where=batch["mask"])


# With data_axis, each device loops over the rows that it holds, and the gradients are
# summed across devices once for each step instead of once for each micro-batch.
value_and_grad = ox.accumulated_value_and_grad(
    compute_mean_loss, weight=lambda batch: batch["mask"].sum(), data_axis="data"
)


@jax.jit(donate_argnums=(0, 1))
def train_step(
    params: Params, state: optax.OptState, batch: Batch
) -> tuple[Params, optax.OptState, jax.Array]:
    loss, grads = value_and_grad(params, ox.split_batch(batch, MICRO_BATCH_COUNT))
    return *ox.apply_gradients(tx, grads, state, params), loss


def train_on_devices(devices: Sequence[jax.Device]) -> dict[str, float]:
    """Trains with parameters and batches sharded over `devices`. Returns the metrics."""
    mesh, rng = jax.sharding.Mesh(devices, "data"), np.random.default_rng(0)

    def shard_rows(array: np.ndarray) -> jax.Array:
        """Builds a global array from the rows of `array` that belong to this process."""
        # For simplicity, every process creates the whole array. A real data loader would
        # read only the rows of its own process.
        rows = np.split(array, jax.process_count())[jax.process_index()]
        return jax.make_array_from_process_local_data(
            jax.NamedSharding(mesh, jax.P("data")), rows
        )

    with jax.set_mesh(mesh):
        shapes = {"up": (WIDTH, WIDTH), "down": (WIDTH,)}
        params = {
            name: shard_rows(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()
        }
        state = jax.jit(tx.init)(params)
        for _ in range(STEP_COUNT):
            x, mask = (
                shard_rows(rng.normal(size=(BATCH_SIZE, WIDTH))),
                shard_rows(rng.random(BATCH_SIZE) < 0.8),
            )
            params, state, loss = train_step(params, state, {"x": x, "mask": mask})
        # Every process must call metrics and diagnose, even if only one process logs them.
        metrics = {"loss": loss, **ox.metrics(state)}
        for finding in ox.diagnose(state):
            print(finding)
    return {key: float(value) for key, value in metrics.items()}


def run_process(
    train_fn: TrainFn, device_count: int, address: str, process_id: int
) -> dict[str, float]:
    """Connects to the coordinator at `address`, and runs `train_fn` on all devices."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)
    jax.distributed.initialize(
        address,
        PROCESS_COUNT,
        process_id,
        # Without a bind address, the coordinator would listen on all network interfaces.
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    metrics = train_fn(jax.devices())
    jax.distributed.shutdown()
    return metrics


def is_host_name_loopback() -> bool:
    """Returns whether the host name resolves only to loopback addresses.

    Gloo, which connects JAX's CPU processes, listens on the address of the host name.
    """
    try:
        addresses = socket.getaddrinfo(socket.gethostname(), None)
    except socket.gaierror:
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in addresses)


def run_in_processes(train_fn: TrainFn, devices: int) -> list[dict[str, float]]:
    """Runs `train_fn` in processes with `devices` devices each. Returns their results."""
    if not is_host_name_loopback():
        sys.exit(
            f"The host name {socket.gethostname()!r} must resolve to loopback only, or the "
            f"processes would listen on the network. Map it to {LOOPBACK_ADDRESS} in "
            "/etc/hosts, or start the container with --hostname localhost."
        )
    with socket.create_server((LOOPBACK_ADDRESS, 0)) as probe_socket:
        address = f"{LOOPBACK_ADDRESS}:{probe_socket.getsockname()[1]}"
    with ProcessPoolExecutor(PROCESS_COUNT, multiprocessing.get_context("spawn")) as pool:
        run = functools.partial(run_process, train_fn, devices, address)
        return list(pool.map(run, range(PROCESS_COUNT)))


def main() -> None:
    results = run_in_processes(train_on_devices, devices=2)
    print("Metrics of the last step, with one column for each process:")
    for key in results[0]:
        print(f"  {key:36}", *(f"{metrics[key]:14.7g}" for metrics in results))


if __name__ == "__main__":
    main()
