"""No kernel reads a register that may not have been written.

The assembler assumes that of every kernel, and miscompiles one that merely copies such a register.
The emulator runs the C++ and cannot show it, so this reads the PTX.
"""

import re
from collections import defaultdict
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm
from jax_cutlass._runtime import nvrtc, target
from jax_cutlass._runtime.headers import INCLUDE_FOLDER
from tests.kernels.compilation import ATTENTION, FAMILIES, HOPPER, REALISTIC, factors, needs_nvrtc

pytestmark = needs_nvrtc
_REGISTER = re.compile(r"%(?:r|rd|rs|f|fd|p)\d+")
_STATEMENT = re.compile(r"(@\S+\s+)?(\S+)\s*(\{[^}]*\}|[^,]*)(.*)", re.DOTALL)


def ptx_of(source):
    library = nvrtc._library()
    names, texts = ([each[i].encode() for each in source.headers] for i in (0, 1))
    _, program = library.nvrtcCreateProgram(source.text.encode(), b"k.cu", len(names), texts, names)
    options = [*nvrtc.OPTIONS[:2], "-arch=compute_90a", f"--include-path={INCLUDE_FOLDER}"]
    library.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    text = bytearray(library.nvrtcGetPTXSize(program)[1])
    library.nvrtcGetPTX(program, text)
    library.nvrtcDestroyProgram(program)
    return text.rstrip(b"\0").decode()


def read_before_written(ptx):
    """Other than wgmma's accumulators, which its first instruction is told to ignore."""
    code = re.sub("//.*", "", ptx[ptx.index(".entry") :])
    blocks, successors, name, accumulators = defaultdict(list), defaultdict(set), "entry", set()
    for number, text in enumerate(part.lstrip("{} \n\t") for part in re.split(r";|(?<=:)\n", code)):
        if label := re.search(r"(\$L\w+):$", text):
            successors[name].add(label[1])
            name = label[1]
        elif text and not text.startswith("."):
            guard, operation, first, rest = _STATEMENT.match(text).groups("")
            writes = not first.startswith("[") and not operation.startswith("bar")
            written = set(_REGISTER.findall(first)) if writes else set()
            read = set(_REGISTER.findall(guard + first * (not writes) + rest))
            blocks[name].append((read, written))
            accumulators |= written if operation.startswith("wgmma") else set()
            if operation.startswith(("bra", "ret", "trap")):
                successors[name] |= {first.strip(), number} if guard else {first.strip()}
                name = number

    live, before = defaultdict(set), None
    while before != (before := sum(map(len, live.values()))):
        for name in reversed([*blocks, *successors]):
            needed = set().union(*(live[each] for each in successors[name]))
            for read, written in reversed(blocks[name]):
                needed = needed - written | read
            live[name] = needed
    return live["entry"] - accumulators


def test_a_value_from_the_turn_before_is_found():
    loop = ".entry k;\n{}$L1:\nst.u32 [%rd1], %r1;\nmov.u32 %r1, 5;\n@%p1 bra $L1;\nret;"
    start = "mov.u64 %rd1, 0;\nsetp.eq.u32 %p1, 1, 1;\n"
    assert read_before_written(loop.format(start)) == {"%r1"}
    assert not read_before_written(loop.format(f"{start}mov.u32 %r1, 0;\n"))


def deferring(a, b):
    config = GemmConfig(tile_m=128, tile_n=128, schedule="cooperative")
    return cutlass_gemm(
        a, b, epilogue=lambda z: z + jnp.arange(1024), config=config, out_dtype="float32"
    )


CASES = {"deferring": (deferring, *factors(1024, 1024, 128)), "hopper": HOPPER["ports"]}
CASES |= {"chain": HOPPER["chain-bfloat16"], "attention": list(ATTENTION.values())[1]}
CASES |= {name: FAMILIES[name] for name in ("warp", "simt", "warp-tf32-split")}
CASES |= {name: REALISTIC[name] for name in ("plain", "residual", "float8", "float8-inference")}
CASES |= {name: REALISTIC[name] for name in ("nvfp4-8", "nf4-8")} | {"nf4": FAMILIES["warp-nf4"]}


@pytest.mark.parametrize("name", CASES)
def test_every_register_is_written_first(monkeypatch, name):
    function, *arguments = CASES[name]
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90")
    with mock.patch.object(target, "cubin_for", return_value=b"cubin") as compile_source:
        jax.jit(lambda *x: function(*x)).trace(*arguments).lower(lowering_platforms=("cuda",))
    sources = {call.args[0] for call in compile_source.call_args_list}
    assert sources
    for source in sources:
        assert name != "deferring" or "DeferringEpilogue" in source.text
        assert not read_before_written(ptx_of(source))
