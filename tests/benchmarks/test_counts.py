"""Tests the HLO counter of `make bench-h100` on a program that can be counted by hand."""

from benchmarks.h100.counts import Counts, count_operations

PROGRAM = """
%lookup (t: f32[1000,8], i: s32[2]) -> f32[2,8] {
  %t = f32[1000,8]{1,0} parameter(0)
  %i = s32[2]{0} parameter(1)
  ROOT %rows = f32[2,8]{1,0} gather(%t, %i), offset_dims={1}
}

%busy (x: bf16[10]) -> bf16[10] {
  %x = bf16[10]{0} parameter(0)
  ROOT %y = bf16[10]{0} copy(%x)
}

%idle (z: bf16[10]) -> bf16[10] {
  ROOT %z = bf16[10]{0} parameter(0)
}

ENTRY %main (a: f32[1000,8], b: s32[2], c: bf16[10]) -> bf16[10] {
  %a = f32[1000,8]{1,0} parameter(0)
  %b = s32[2]{0} parameter(1)
  %c = bf16[10]{0} parameter(2)
  %f = f32[2,8]{1,0} fusion(%a, %b), kind=kLoop, calls=%lookup
  %s = f32[2,8]{1,0} all-reduce-start(%f), to_apply=%idle
  %d = f32[2,8]{1,0} all-reduce-done(%s)
  %k = bf16[10]{0} while(%c), body=%busy, backend_config={"known_trip_count":{"n":"3"}}
  %u = bf16[10]{0} while(%c), condition=%idle, body=%busy
  ROOT %e = bf16[10]{0} conditional(%b, %c, %c), branch_computations={%idle, %busy}
}
"""


LOOKUP_BYTES = 64 + 8 + 64  # Two rows and two indices are read, and two rows are written.
COPY_BYTES = 20 + 20


def test_call_takes_most_expensive_branch_and_assumed_iterations():
    assert count_operations(PROGRAM) == Counts(LOOKUP_BYTES + 5 * COPY_BYTES, 7, 3, 64, 1)
    assert count_operations(PROGRAM, iteration_count=3) == Counts(
        LOOKUP_BYTES + 7 * COPY_BYTES, 9, 5, 64, 1
    )


def test_idle_call_takes_cheapest_branch_and_skips_loops_of_unknown_length():
    expected = Counts(LOOKUP_BYTES + 3 * COPY_BYTES, 5, 2, 64, 1)
    assert count_operations(PROGRAM, idle=True) == expected
