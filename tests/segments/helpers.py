"""Helpers for the segment reduction tests, including a float64 NumPy reference."""

import numpy as np

import optax_ext as ox

EMPTY_RESULTS = {
    "prod": 1,
    "argmax": -1,
    "argmin": -1,
    "logsumexp": -np.inf,
    "logmeanexp": -np.inf,
}


def reduce_in_float64(rows, ids, size, reduction, weights=None):
    """Applies `reduction` to the `rows` that share a value in `ids`, with NumPy.

    Returns one result for each id in `range(size)`. Rows with other ids are ignored.
    """
    rows = np.asarray(rows, np.float64)
    weights = np.ones(len(rows)) if weights is None else np.asarray(weights, np.float64)
    weights = weights.reshape(weights.shape + (1,) * (rows.ndim - weights.ndim))
    shape = () if reduction == "count" else rows.shape[1:]
    results = np.full((size, *shape), EMPTY_RESULTS.get(reduction, 0), float)
    for segment in set(ids) & set(range(size)):
        (positions,) = np.nonzero(ids == segment)
        x, w = rows[positions], weights[positions]
        total, weight_sum = (w * x).sum(0), w.sum(0)
        variance = (w * (x - total / weight_sum) ** 2).sum(0) / weight_sum
        results[segment] = {
            "sum": total,
            "mean": total / weight_sum,
            "sqrtn": total / np.sqrt((w * w).sum(0)),
            "var": variance,
            "std": np.sqrt(variance),
            # The product can overflow, so it is computed only if it is requested.
            "prod": x.prod(0) if reduction == "prod" else None,
            "count": len(x),
            "max": x.max(0),
            "min": x.min(0),
            "argmax": positions[x.argmax(0)],
            "argmin": positions[x.argmin(0)],
            "logsumexp": np.logaddexp.reduce(x),
            "logmeanexp": np.logaddexp.reduce(x) - np.log(len(x)),
        }[reduction]
    return results


def lengths_to_ids(lengths, rows):
    """Returns `rows` segment ids, in which id `i` is repeated `lengths[i]` times.

    The remaining elements are -1, which marks padding.
    """
    ids = np.repeat(np.arange(len(lengths)), np.array(lengths, int))
    return np.pad(ids, (0, rows - len(ids)), constant_values=-1)


def make_reduction_fns(lengths, reduction, rows):
    """Returns three equivalent functions of `(data, weights)`.

    They call `lengths_reduce`, `segment_reduce` on shuffled rows, and `embedding_bag`.
    """
    ids, order = lengths_to_ids(lengths, rows), np.random.default_rng(0).permutation(rows)

    def shuffle_rows(x):
        return None if x is None else x[order]

    def reduce_by_ids(x, w=None):
        result = ox.segment_reduce(
            x[order], ids[order], len(lengths), reduction, weights=shuffle_rows(w)
        )
        return (
            np.append(order, -1).astype(result.dtype)[result]
            if "arg" in reduction
            else result
        )

    return [
        lambda x, w=None: ox.lengths_reduce(x, lengths, reduction, weights=w),
        reduce_by_ids,
        lambda x, w=None: ox.embedding_bag(
            x[order], np.argsort(order), lengths, reduction, weights=w
        ),
    ]
