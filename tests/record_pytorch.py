"""Records PyTorch's results in `data/pytorch_values.json`, so that tests need no PyTorch.

Run it as `python tests/record_pytorch.py`, which needs PyTorch but not JAX. The tests
import the inputs from this module.
"""

import json
from pathlib import Path

import numpy as np

LEARNING_RATE = 0.5
# The gradient's magnitude in each table column. The largest is far above every optimizer's
# `eps`, and the smallest is below it.
SCALES = np.float32([1.0, 1e-5, 1e-8, 1e-11])
# The embedding table rows to look up, with shape `[4 steps, 2 bags, 2 rows per bag]`. Row 1
# is not looked up in the second step, row 3 is first looked up in the third, and row 4
# never is.
IDS = np.array([[[0, 1], [0, 2]], [[0, 2], [2, 2]], [[3, 0], [1, 3]], [[1, 2], [3, 0]]])
TABLE_SHAPE = (5, len(SCALES))
# The gradient of the loss with respect to the output of each bag in `IDS`. No table row
# that is looked up gets a zero gradient.
COTANGENTS = np.float32(np.cos(np.arange(32)).reshape(4, 2, 4)) * SCALES
# Each case is `(gradient, max_norm)`. The gradient's two elements are separate parameters.
CLIPPING_CASES = [
    (np.float32([3, -4]) * x, c * x) for x in (1.0, 1e-6) for c in (1.0, 5.5, 10.0)
]
# `EDGES` are the rows to reduce, and `RECEIVERS` are their segment ids. Segment 2 of 4 is
# empty. Segment 1 has a tied maximum and a zero, which are special cases for the gradients
# of "amax" and "prod".
EDGES = np.float32([[3, 0], [-1, 5], [3, -2], [4, 0.5], [2, 7], [-6, 1.5]])
RECEIVERS = np.array([1, 0, 1, 3, 0, 1])


def record_results():
    import torch
    from torch.optim import lr_scheduler

    def train_table(optimizer_class, accumulation_steps=1):
        """Returns the gradient and the embedding table after each batch."""
        bag = torch.nn.EmbeddingBag.from_pretrained(
            torch.zeros(TABLE_SHAPE), freeze=False, sparse=True
        )
        optimizer, grads, tables = (
            optimizer_class(bag.parameters(), lr=LEARNING_RATE),
            [],
            [],
        )
        for count, (ids, cotangents) in enumerate(zip(IDS, COTANGENTS, strict=True), 1):
            (
                (bag(torch.tensor(ids)) * torch.tensor(cotangents)).sum()
                / accumulation_steps
            ).backward()
            grads.append(bag.weight.grad.to_dense().tolist())
            if count % accumulation_steps == 0:
                optimizer.step()
                optimizer.zero_grad()
            tables.append(bag.weight.tolist())
        return grads, tables

    def clip_gradient(grad, max_norm):
        params = [torch.zeros(()) for _ in grad]
        for param, part in zip(params, grad, strict=True):
            param.grad = torch.tensor(part)
        norm = torch.nn.utils.clip_grad_norm_(params, max_norm)
        return [norm.item(), *(param.grad.item() for param in params)]

    def reduce_segments(reduction):
        """Reduces the rows of `EDGES` that have the same id in `RECEIVERS` with PyTorch.

        Returns the result, and the gradient of `sin(result).sum()` with respect to `EDGES`.
        """
        rows = torch.tensor(EDGES, requires_grad=True)
        index = torch.tensor(RECEIVERS)[:, None].expand_as(rows)
        initial = torch.full((4, 2), float(reduction == "prod"))
        # PyTorch assigns part of the gradient to any element of `initial` that equals its
        # segment's maximum or minimum, even with include_self=False. The fill value 99
        # prevents that, because it does not occur in `EDGES`.
        initial[RECEIVERS] = 99
        value = initial.scatter_reduce(0, index, rows, reduction, include_self=False)
        return value.tolist(), torch.autograd.grad(value.sin().sum(), rows)[0].tolist()

    def create_scheduler():
        optimizer = torch.optim.SGD([torch.zeros(())], lr=LEARNING_RATE)
        parts = [
            lr_scheduler.LinearLR(optimizer, 0.2, 0.8, 3),
            lr_scheduler.ExponentialLR(optimizer, 0.5),
            lr_scheduler.CosineAnnealingLR(optimizer, 4, 0.1),
        ]
        return lr_scheduler.SequentialLR(optimizer, parts, [3, 7])

    def iterate_learning_rates(scheduler, count):
        for _ in range(count):
            yield scheduler.optimizer.param_groups[0]["lr"]
            scheduler.optimizer.step()
            scheduler.step()

    saved, resumed = create_scheduler(), create_scheduler()
    list(iterate_learning_rates(saved, 5))
    resumed.optimizer.load_state_dict(saved.optimizer.state_dict())
    resumed.load_state_dict(saved.state_dict())
    return {
        "source": f"PyTorch {torch.__version__}, by record_pytorch.py",
        "clip_grad_norm_": [clip_gradient(*case) for case in CLIPPING_CASES],
        "EmbeddingBag": train_table(torch.optim.SGD)[0][0],
        "SGD every 2": train_table(torch.optim.SGD, accumulation_steps=2)[1],
        "Adagrad": train_table(torch.optim.Adagrad)[1],
        "SparseAdam": train_table(torch.optim.SparseAdam)[1],
        "scatter_reduce": {
            x: reduce_segments(x) for x in ("sum", "mean", "prod", "amax", "amin")
        },
        "SequentialLR": list(iterate_learning_rates(create_scheduler(), 12)),
        "last_epoch": saved.state_dict()["last_epoch"],
        "resumed": list(iterate_learning_rates(resumed, 7)),
    }


if __name__ == "__main__":
    values = json.loads(
        json.dumps(record_results()), parse_float=lambda x: float(f"{float(x):.8g}")
    )
    lines = ",\n".join(f'  "{name}": {json.dumps(x)}' for name, x in values.items())
    (Path(__file__).parent / "data/pytorch_values.json").write_text(f"{{\n{lines}\n}}\n")
