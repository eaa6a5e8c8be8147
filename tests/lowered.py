"""Reads what a function lowers to: its kernels, and the operations around them."""

import collections
import math
import re
from dataclasses import dataclass
from unittest import mock

import jax
from jax.extend.mlir import ir

from jax_cutlass._primitive.lowering import custom_call
from jax_cutlass._runtime import target

_COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"


@dataclass(frozen=True)
class Lowered:
    # One for each distinct call.
    problems: list
    # The name of each operation that runs, and the elements in its largest result.
    operations: list

    @property
    def calls(self):
        return sum(name == target.CUDA_CALL_NAME for name, _ in self.operations)

    def others_with(self, elements):
        """The operations of XLA's own that write this many elements or more."""
        free = (target.CUDA_CALL_NAME, "reshape", "optimization_barrier")
        return [name for name, size in self.operations if size >= elements and name not in free]


def lower_for_cuda(function, *arguments):
    """Lowers for an H100. Nothing is compiled, so it needs neither NVRTC nor the extension."""
    with (
        mock.patch.dict("os.environ", JAX_CUTLASS_ARCH="sm_90"),
        mock.patch.object(target, "cubin_for", lambda source, _: repr(source).encode()),
        mock.patch.object(target, "check_extension"),
        mock.patch.object(custom_call, "recipe_for", wraps=custom_call.recipe_for) as recipe_for,
    ):
        traced = jax.jit(lambda *values: function(*values)).trace(*arguments)
        module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    functions = {
        function.sym_name.value: function
        for function in module.body.operations
        if function.operation.name == "func.func"
    }
    problems = [call.args[0] for call in recipe_for.call_args_list]
    return Lowered(problems, list(_operations(functions["main"], functions)))


def _operations(parent, functions):
    for region in parent.regions:
        for operation in (operation for block in region for operation in block):
            name = operation.operation.name.split(".")[-1]
            if name == "call":
                yield from _operations(functions[operation.attributes["callee"].value], functions)
                continue
            if name == "custom_call":
                name = operation.attributes["call_target_name"].value
            shapes = [ir.RankedTensorType(result.type).shape for result in operation.results]
            yield name, max(map(math.prod, shapes), default=0)
            yield from _operations(operation, functions)


def collectives(compiled):
    """How many elements each kind of collective gives a device, in a compiled program."""
    elements = collections.Counter()
    for types, kind in re.findall(rf"= (.*?) ({_COLLECTIVES})(?:-start)?\(", compiled.as_text()):
        for shape in re.findall(r"\[([\d,]*)\]", types):
            elements[kind] += math.prod(map(int, filter(None, shape.split(","))))
    return elements
