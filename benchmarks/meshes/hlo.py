"""Reads the text of a compiled module, and adds up what one device moves when it runs."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from jax_cutlass._runtime.target import CUDA_CALL_NAME

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*\{\n((?: .*\n)+)", re.MULTILINE)
_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", re.MULTILINE
)
_COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-permute)(-start)?"
)
# They read only as much of their first operand as they write.
_PARTIAL_READS = ("slice", "dynamic-slice", "gather")
# For each that writes into its first operand, the position of the update.
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}


@dataclass(frozen=True)
class Instruction:
    type: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def is_ours(self) -> bool:
        return f'custom_call_target="{CUDA_CALL_NAME}"' in self.attributes

    @property
    def elements(self) -> int:
        """The number of elements of its largest result."""
        return max((count for _, count in self._arrays()), default=0)

    @property
    def bytes(self) -> int:
        return sum(bits * count for bits, count in self._arrays()) // 8

    def _arrays(self) -> Iterator[tuple[int, int]]:
        for bits, shape in re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", self.type):
            yield int(bits or 8), math.prod(map(int, filter(None, shape.split(","))))

    def callee(self, attribute: str) -> str | None:
        found = re.search(rf"\b{attribute}=%([^\s,]+)", self.attributes)
        return found[1] if found else None


# Instructions by name, in order. The last is the root.
Computation = dict[str, Instruction]


def computations_of(text: str) -> dict[str, Computation]:
    """Returns a module's computations by name. The last is the entry."""
    return {
        name: {
            result: Instruction(kind, opcode, re.findall(r"%([^\s,]+)", operands), attributes)
            for result, kind, opcode, operands, attributes in _INSTRUCTION.findall(body)
        }
        for name, body in _COMPUTATION.findall(text)
    }


@dataclass
class Traffic:
    """Bytes for one device. A loop whose length XLA does not know counts once."""

    # The larger side of each collective. An all-reduce is a reduce-scatter and an all-gather.
    collectives: int = 0
    # What kernels other than products and custom calls read and write, with no regard to caches.
    passes: int = 0


def traffic_of(text: str) -> Traffic:
    computations, traffic = computations_of(text), Traffic()
    pending = [(list(computations)[-1], 1)]
    while pending:
        name, repeats = pending.pop()
        body = computations[name]
        for step in body.values():
            read = sum(body[operand].bytes for operand in step.operands)
            if collective := _COLLECTIVE.fullmatch(step.opcode):
                # The start of a collective returns its operands beside its results.
                written = step.bytes - read * bool(collective[2])
                is_double = collective[1] == "all-reduce"
                traffic.collectives += repeats * (2 * read if is_double else max(read, written))
            elif step.opcode == "fusion":
                traffic.passes += repeats * _pass_bytes(computations[step.callee("calls") or ""])
            elif step.opcode in ("copy", "transpose", "sort"):
                traffic.passes += repeats * (read + step.bytes)
            elif step.opcode == "while":
                length = re.search(r'"known_trip_count":\{"n":"(\d+)"', step.attributes)
                pending.append(
                    (step.callee("body") or "", repeats * int(length[1] if length else 1))
                )
            elif step.opcode in ("call", "async-start", "fusion-start"):
                pending.append((step.callee("calls") or step.callee("to_apply") or "", repeats))
    return traffic


def _pass_bytes(fusion: Computation) -> int:
    """Returns the bytes that a fusion moves, or 0 if it is a product or a custom call."""
    steps = list(fusion.values())
    if any(step.opcode in ("dot", "ragged-dot", "custom-call") for step in steps):
        return 0

    def source(name: str) -> str:
        return source(fusion[name].operands[0]) if fusion[name].opcode == "bitcast" else name

    read = {name: 0 for name, step in fusion.items() if step.opcode == "parameter"}
    for step in (step for step in steps if step.opcode != "bitcast"):
        for place, name in enumerate(map(source, step.operands)):
            if name in read and (place or step.opcode not in _UPDATES):
                is_partial = place == 0 and step.opcode in _PARTIAL_READS
                read[name] += (step if is_partial else fusion[name]).bytes
    total = sum(min(size, fusion[name].bytes) for name, size in read.items())
    roots = steps[-1].operands if steps[-1].opcode == "tuple" else list(fusion)[-1:]
    for root in (fusion[source(name)] for name in roots):
        is_update = root.opcode in _UPDATES
        total += (fusion[root.operands[_UPDATES[root.opcode]]] if is_update else root).bytes
    return total
