"""Counts the memory traffic, kernels, host synchronizations and collectives in HLO text."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) .*\{\n((?:  .*\n)+)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"(%\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEES = re.compile(r"(?:calls|to_apply|body|_computations?)=(\{.*?\}|%[^\s,]+)")
_NAME = re.compile(r"%[^\s,)}]+")
_KNOWN_ITERATION_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')

_NO_KERNEL_OPCODES = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
}
_COLLECTIVE_PREFIXES = ("all-", "reduce-scatter", "collective-", "ragged-all-to-all")
# These opcodes read only a part of their first operand, or overwrite a part of it in place.
_PARTIAL_READ_OPCODES = ("gather", "slice", "dynamic-slice")
_PARTIAL_WRITE_OPCODES = ("scatter", "dynamic-update-slice")
# These opcodes are element-wise. In a fused kernel, they compute only the output elements
# that later instructions read.
_ELEMENTWISE_OPCODES = ("bitcast", "convert", "multiply", "divide")


@dataclasses.dataclass(frozen=True, order=True)
class Counts:
    """The work that one device does in one call of a program.

    Attributes:
        memory_bytes: The total size of the operands and results of all kernels.
        kernel_count: The number of kernel launches. A sort or a library call counts as one.
        host_sync_count: The number of times that the host waits for the device. It does so
            for each conditional, and for each condition of a loop of unknown length.
        communicated_bytes: The total size of the operands of all collectives.
        collective_count: The number of collectives.
    """

    memory_bytes: int = 0
    kernel_count: int = 0
    host_sync_count: int = 0
    communicated_bytes: int = 0
    collective_count: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Counts(*map(sum, pairs))

    def __mul__(self, factor: int) -> "Counts":
        return Counts(*(factor * value for value in dataclasses.astuple(self)))


class _Instruction(NamedTuple):
    result_bytes: int
    opcode: str
    operands: list[str]
    callees: list[str]
    attributes: str


_Computation = dict[str, _Instruction]


def count_operations(program: str, idle: bool = False, iteration_count: int = 1) -> Counts:
    """Returns the counts for one call of `program`.

    Args:
        program: The result of `Compiled.as_text()`.
        idle: Selects which execution path is counted. If false, each conditional takes its
            most expensive branch. If true, each takes its cheapest branch, and loops of
            unknown length run zero iterations.
        iteration_count: The number of iterations assumed for a loop of unknown length.
    """
    computations = {
        "entry" if is_entry else name: dict(map(_parse_instruction, body.splitlines()))
        for is_entry, name, body in _COMPUTATION.findall(program)
    }

    def count_computation(name: str) -> Counts:
        body = computations[name]
        return sum((count_instruction(x, body) for x in body.values()), Counts())

    def count_instruction(instruction: _Instruction, body: _Computation) -> Counts:
        result_bytes, opcode, operands, callees, attributes = instruction
        # An asynchronous operation is counted once, at its "-start" instruction, so its
        # "-update" and "-done" instructions count as zero.
        if opcode in _NO_KERNEL_OPCODES or opcode.endswith(("-done", "-update")):
            return Counts()
        if opcode in ("call", "async-start"):
            return count_computation(callees[0])
        if opcode == "conditional":
            branch = (min if idle else max)(map(count_computation, callees))
            return branch + Counts(host_sync_count=1)
        if opcode == "while":
            iteration = count_computation(callees[0])
            if match := _KNOWN_ITERATION_COUNT.search(attributes):
                return iteration * int(match[1])
            assumed_count = 0 if idle else iteration_count
            return iteration * assumed_count + Counts(host_sync_count=assumed_count + 1)
        if opcode == "fusion":
            return Counts(_count_fusion_bytes(computations[callees[0]]), kernel_count=1)
        operand_bytes = sum(body[operand].result_bytes for operand in operands)
        if opcode.startswith(_COLLECTIVE_PREFIXES):
            return Counts(
                kernel_count=1, communicated_bytes=operand_bytes, collective_count=1
            )
        return Counts(operand_bytes + result_bytes, kernel_count=1)

    return count_computation("entry")


def _parse_instruction(line: str) -> tuple[str, _Instruction]:
    name, result_type, opcode, operands, attributes = _INSTRUCTION.search(line).groups()
    result_bytes = sum(
        math.prod(map(int, filter(None, shape.split(",")))) * int(bit_count or 8) // 8
        for _, bit_count, shape in _ARRAY.findall(result_type)
    )
    callees = _NAME.findall(" ".join(_CALLEES.findall(attributes)))
    operand_names = _NAME.findall(operands)
    return name, _Instruction(result_bytes, opcode, operand_names, callees, attributes)


def _count_fusion_bytes(fusion: _Computation) -> int:
    """Returns the bytes that a fused kernel reads and writes.

    For a gather, scatter or slice, only the accessed elements are counted.
    """
    *_, root = fusion.values()

    def count_accessed_bytes(instruction: _Instruction) -> int:
        if instruction.opcode not in _PARTIAL_WRITE_OPCODES:
            return instruction.result_bytes
        updates = instruction.operands[-1 if instruction.opcode == "scatter" else 1]
        return min(instruction.result_bytes, fusion[updates].result_bytes)

    def iter_read_bytes(name: str) -> Iterator[float]:
        """Yields the bytes that each consumer of the instruction `name` reads from it.

        It yields inf for a consumer that reads the entire array.
        """
        partial_opcodes = _PARTIAL_READ_OPCODES + _PARTIAL_WRITE_OPCODES
        for user_name, user in fusion.items():
            if name not in user.operands:
                continue
            if user.opcode in _ELEMENTWISE_OPCODES and user is not root:
                yield from iter_read_bytes(user_name)
            elif user.opcode in partial_opcodes and user.operands[0] == name:
                yield count_accessed_bytes(user)
            else:
                yield math.inf

    read_bytes = sum(
        min(instruction.result_bytes, sum(iter_read_bytes(name)))
        for name, instruction in fusion.items()
        if instruction.opcode == "parameter"
    )
    return int(read_bytes) + count_accessed_bytes(root)
