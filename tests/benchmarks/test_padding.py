"""Tests the inputs of the padding benchmark."""

import numpy as np

from benchmarks import padding


def test_pack_on_host_fills_rows_by_first_fit_decreasing():
    tokens = np.array([[1, 0, 0, 0], [2, 3, 4, 0], [5, 6, 0, 0], [7, 0, 0, 0]])
    batch = {"tokens": tokens, "mask": tokens > 0}
    packed, micro_batch_count = padding.pack_on_host(batch, row_count=2)
    assert micro_batch_count == 1
    assert packed["tokens"][0].tolist() == [[2, 3, 4, 1], [5, 6, 7, 0]]
    assert packed["segment_ids"][0].tolist() == [[2, 2, 2, 1], [3, 3, 4, 0]]
    assert packed["positions"][0].tolist() == [[0, 1, 2, 0], [0, 1, 0, 0]]
    assert not packed["mask"][1].any()
