"""What the cost model knows of one kind of GPU."""

import dataclasses
import json
from dataclasses import dataclass
from typing import get_type_hints


@dataclass(frozen=True)
class Rates:
    """What the hardware does. Rates are for one multiprocessor."""

    # Cycles a second, under load.
    clock: float
    # Products of 16-bit elements a cycle.
    wgmma: float
    # Products of float32 elements a cycle, without tensor cores.
    simt: float
    # What a block should move in its life, where blocks are not persistent.
    block_bytes: float
    # A matrix that is read once streams more slowly with more than this requested at a time.
    bytes_in_flight: float
    # The fraction of the multiprocessors that clusters of 3 can fill, and larger ones. A cluster
    # lies within one group of multiprocessors, and the groups' sizes differ from card to card.
    # They count only where no GPU is attached whose driver can be asked.
    triple_cluster_share: float
    large_cluster_share: float
    # A cluster beyond two blocks, swapped operands and a split last wave must each gain this share
    # to be chosen. Among thousands of tilings, some would otherwise win by the model's error alone.
    doubt: float


@dataclass(frozen=True)
class MemoryCosts:
    """Device memory, and the small kernels that only copy or add."""

    # The fraction of memory's peak rate that a kernel reaches.
    efficiency: float
    # Cycles to start a kernel that copies a factor or adds up partial sums.
    small_launch: float
    # The rate at which partial sums are read back, over the usual one. Many are still in L2.
    partials_efficiency: float


@dataclass(frozen=True)
class EpilogueCosts:
    """Instructions that a thread spends on moving an element, besides the program's own."""

    # For each byte of a matrix operand or result.
    byte: float
    # For each row of a slice, shared among the row's elements.
    slice: float
    # For a load or store without TMA, shared among the elements that it moves.
    narrow_access: float
    # For each reduction.
    reduction: float


@dataclass(frozen=True)
class HopperCosts:
    """The `hopper` main loop. Times are cycles of one multiprocessor. A line is 128 bytes of L2."""

    # To start the kernel.
    launch: float
    # More, for each doubling of its clusters.
    cluster_launch: float
    # For a cluster that splits K to add its sums, and more for each byte that a warp receives.
    cluster_sum: float
    cluster_sum_byte: float
    # For a block of such a cluster to load a line. No neighbour asks L2 for the same one.
    unshared_line: float
    # For TMA to request a line.
    request: float
    # For L2 to serve a line while every multiprocessor is asking.
    serve: float
    # The same, in a kernel with clusters.
    cluster_serve: float
    # For a multiprocessor to receive a line.
    receive: float
    # The same, for a line that goes to several.
    multicast: float
    # For cp.async to bring a line of a gathered factor, however many warps ask.
    gather: float
    # For TMA to fill a line beyond the matrix with zeros, which is slower than loading it.
    zero_fill: float
    # The fraction of an edge tile's extra time that the whole kernel waits for.
    edge: float
    # Extra lines to request for each row of a tile that starts in the middle of a line.
    straddle: float
    # The same, to serve and to receive.
    served_straddle: float
    # How many times more that costs, if it also starts in the middle of a 32-byte sector.
    split_sector: float
    # Extra time in memory for a matrix of the epilogue whose slices end in the middle of a sector.
    split_store: float
    # Extra lines for each line, when TMA's boxes are half as wide.
    narrow_box: float
    # From a stage's release until it is full again.
    load_latency: float
    # The most that the epilogue's traffic adds to that.
    queue_latency: float
    # What each doubling of a cluster adds to it, as a stage waits for its slowest block.
    cluster_latency: float
    # From a slice's release until TMA has brought the operand's next one.
    operand_latency: float
    # For a slice of an operand that the threads load themselves.
    direct_latency: float
    # For each line of a slice, however short, while the epilogue runs.
    slice_line: float
    # What such a line takes from the main loop's requests, in lines.
    slice_request: float
    # Memory's time grows by this power of the tiles' area over the product's.
    imbalance: float
    # At its power limit the card slows down. Cycles lost for each line that L2 serves.
    serve_energy: float
    # Cycles lost for each line that wgmma reads from shared memory.
    read_energy: float
    # Cycles lost for each line of a tile's longer side, when the shorter is 64 or less.
    thin_energy: float
    # Cycles lost for each epilogue instruction that ping-pong hides.
    instruction_energy: float
    # The work (products times operand bits) after which a multiprocessor is at that limit.
    hot_bits: float
    # How many times slower fp8 runs because it waits for each step's sums.
    promotion: float
    # The same in ping-pong, where the other warpgroup cannot hide the wait.
    pingpong_promotion: float
    # For each byte of a step's tables of block scales.
    table_byte: float
    # For each sum of a tile in each step, where every column has a scale of its own.
    column_scale: float
    # Where runs of columns share a scale instead: for each run in each row of a tile, in each step.
    run_scale: float
    # For each epilogue instruction of a thread, in a cooperative tile.
    cooperative_instruction: float
    # The same in ping-pong.
    pingpong_instruction: float
    # The fraction of either that a block's last tile takes, with no loads or wgmma beside it.
    last_instruction: float
    # To start and finish a cooperative tile.
    cooperative_tile: float
    # The same in ping-pong.
    pingpong_tile: float
    # The fraction of its traffic's time that a cooperative epilogue waits for.
    burst: float
    # The fraction of that wait which remains when the last slices are deferred.
    deferred: float


@dataclass(frozen=True)
class PortableCosts:
    """The `warp` and `simt` main loops. Times are cycles of one multiprocessor."""

    # To start the kernel.
    launch: float
    # Products of 16-bit elements a cycle that mma.sync sustains.
    mma_rate: float
    # Bytes a cycle from L2.
    copy_rate: float
    # From issuing a cp.async until its data has arrived.
    copy_latency: float
    # For each step of K.
    step: float
    # To start and finish a tile.
    tile: float
    # Memory's time over TMA's, with many blocks on each multiprocessor.
    memory: float
    # What that grows by with just one.
    lone_block: float
    # What it grows by with few waves of blocks, which cannot even out unequal shares of memory.
    few_waves: float
    # Extra time in memory for a factor whose tile takes half of each line that it touches.
    short_line: float
    # Extra time in memory for the epilogue's operands, which no load fetches ahead.
    late_operand: float
    # For each element of a tile that the main loop widens to 16 bits.
    widening: float
    # The same for one that it dequantises on its way into shared memory.
    dequantizing: float


@dataclass(frozen=True)
class MixedCosts:
    """What the `mixed` main loop adds to the costs of `hopper`. Times are in cycles."""

    # For a warp to widen two values for each lane, and for each further operation on them.
    pair: float
    operation: float
    # How much slower that is where one warp has to hide its own latencies.
    lone_warp: float
    # The tensor cores' time over their least.
    tensor_cores: float
    # To wait for a stage, and to release it.
    stage: float
    # For a thread to transpose and finish each of its sums.
    element: float


@dataclass(frozen=True)
class ThinCosts:
    """The `thin` main loop."""

    # Cycles to start the kernel.
    launch: float
    # Instructions for a warp to find its rows.
    warp: float
    # Instructions for each load or store of a thread.
    move: float
    # Instructions for each product of two elements.
    product: float


@dataclass(frozen=True)
class XlaCosts:
    """XLA's own kernels, as of JAX 0.11.2. Unlike the others, these are set by hand."""

    # To start an elementwise kernel.
    launch_seconds: float
    # The most that a small dot takes.
    dot_latency_seconds: float
    # The sizes of a matrix whose product with a vector takes XLA two passes, and no GEMM.
    fewest_summed_columns: int
    most_summed_columns: int
    fewest_summed_rows: int
    most_summed_rows: int
    # 16-bit tensor operations a second on one multiprocessor, at the power limit.
    operations: float
    # Elementwise instructions a second on one multiprocessor.
    instructions: float
    # XLA rounds after every operation, and always uses accurate functions.
    instructions_for_each_of_ours: float
    # How many times slower its tensor cores run on rows that do not start on 4 bytes.
    odd_width: float
    # Assumed: the same on 4 or 8 bytes, which allow asynchronous copies but not TMA.
    even_width: float
    # The same on 8-bit factors that are not contiguous along K.
    transposed_bytes: float
    # The fraction of the usual rate for a dot in Triton that also does the work after it.
    absorbing_efficiency: float
    # The fraction of memory's rate that a dot reaches as it widens quantized weights.
    widening_efficiency: float
    # Assumed: the fraction of the tensor cores' rate for a dot that computes its factors.
    converting_efficiency: float
    # Assumed: it normalizes a row of up to this length in one pass, reductions and all.
    longest_row: float
    # Assumed: NVLink's rate in one direction.
    network_bytes_per_second: float
    # The error of an expected gain: this many seconds, a share of the bare product's time, and a
    # share of what the epilogue adds to that.
    error_seconds: float
    error_share: float
    epilogue_error: float
    # A further share of a memory-bound product's time, if our kernel stores several arrays. Triton
    # might have computed one of them inside the next dot, with no pass of its own.
    reloading_error: float
    # The error of the time of a kernel that also quantises its result, as a share of that time.
    quantizing_error: float
    # Its time for a bare product over ours: with 16-bit factors, wider ones, and narrower ones.
    half_parity: float
    wide_parity: float
    narrow_parity: float
    # The most that a dot takes, over the time of its arithmetic or of its traffic.
    dot_overhead: float
    # How many times slower than 16-bit products it runs those of float64 or true float32.
    precise_slowness: float
    # With less arithmetic than this, a dot leaves room on the GPU for other work. It is about one
    # wave of large tiles with a K of 2048.
    full_wave_seconds: float
    # How many more arrays, of any size, Triton's GEMM reads for the work after the product.
    triton_operands: int
    # It merges dots that share a factor if one's other factor and result have at most this many
    # bytes. That is the default of --xla_gpu_dot_merger_threshold_mb.
    merged_bytes: int
    # The most that one merged dot may be wider than another. It merges at 20 times, and not at 31.
    merged_ratio: float
    # Assumed: how many dots it merges into one, which then share one start.
    merged_dots: float
    # Assumed: how often a dot under `scan` gets a copy of its layer's weights. Triton's GEMM does
    # and cuBLASLt's does not, which the autotuner does not know.
    slice_copy_share: float
    # Assumed: how often a layer norm's sum takes a pass of its own. A softmax's maximum never does.
    norm_pass_share: float
    # Assumed: how often a reduction takes its own pass, though another kernel writes its input.
    reduction_pass_share: float
    # Assumed: the share of its passes' time that it loses once custom calls change its merging.
    # On an H100, one kernel in a network of 45 small products cost those passes 12%.
    disturbed_share: float
    # An operand that is read across its lines wastes most of each sector. That costs as much as
    # this many copies of it.
    strided_copies: float
    # Filling a loop's stacks with zeros takes only a few microseconds if they have fewer bytes.
    least_filled_bytes: int


@dataclass(frozen=True)
class SoftmaxCosts:
    """The gradient of a softmax of a product. These are set by hand."""

    # Assumed: what storing the exponentials adds, in the host's two waits for the loop around the
    # kernel and in the small kernels beside it.
    storing_seconds: float
    # With fewer multiplications, computing the product again takes less time than that.
    least_work_to_store: float
    # XLA writes the zeros that it scatters a pick's gradient into, and reads them again. Assumed:
    # half the time, that replaces another read.
    scatter_passes: float
    # `linear_cross_entropy` works on this many tokens at a time. Each chunk reads and writes the
    # weights' float32 gradient, which then takes under a tenth as long as the chunk's products.
    chunk_tokens: int
    # A small vocabulary gets more tokens, up to this many logits, so that its kernels stay long.
    chunk_logits: int


@dataclass(frozen=True)
class PaddingLimits:
    """When padded copies of factors raise the peak memory too far. These are set by hand."""

    # XLA reorders the work, and our estimate of the peak can then be off by half. So a rise counts
    # only beyond this share of the temporaries.
    certain_rise: float
    # The rise must also be this share of all memory, with the arguments and results.
    harmful_rise: float
    # A kernel may always pad factors that take up to this share of the peak.
    harmless_copy: float


@dataclass(frozen=True)
class ChainCosts:
    """The kernel for chained products. Times are cycles of one multiprocessor."""

    # To start the kernel.
    launch: float
    # To start and end a unit, and the same for one warpgroup, which waits for no other.
    unit: float
    lone_unit: float
    # To store each column of a warpgroup's results.
    stored_column: float
    # To go on to a unit's next matrix.
    visit: float
    # To wait for the next rows, if they have only one stage.
    reload: float
    # What each step waits for barriers and for the tensor cores' pipeline, and the same with no
    # other warpgroup to fill the gaps.
    step: float
    lone_step: float
    # To fill and drain the pipeline of overlapped steps, in each visit.
    drain: float
    # For each instruction of the program, in a warp.
    instruction: float
    # What an online softmax and an operand in shared memory add for each element, in instructions.
    softmax: float
    operand: float
    # How much of the products or the program, whichever is shorter, many warpgroups would hide.
    hidden: float
    # Overlapping hides as much of a short program as so many more warpgroups do.
    overlap: float
    # The bytes that the multiprocessor receives from L2 in a cycle.
    bytes_per_cycle: float
    # Registers that a thread needs besides its tiles, without and with overlapping.
    spare_registers: int
    spare_registers_overlapped: int


# Equal by identity, which keeps the heuristic's cache keys cheap.
@dataclass(frozen=True, eq=False)
class Profile:
    card: str
    rates: Rates
    memory: MemoryCosts
    epilogue: EpilogueCosts
    hopper: HopperCosts
    portable: PortableCosts
    mixed: MixedCosts
    thin: ThinCosts
    chain: ChainCosts
    xla: XlaCosts
    softmax: SoftmaxCosts
    padding: PaddingLimits

    @classmethod
    def from_json(cls, text: str | bytes) -> "Profile":
        data = json.loads(text)
        groups = get_type_hints(cls)
        return cls(data.pop("card"), **{name: groups[name](**own) for name, own in data.items()})

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2) + "\n"
