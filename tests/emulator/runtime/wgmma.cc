// Each warp multiplies its own 16 rows. It reads shared memory from the issue until the wait, and
// only then do its accumulators change.
#include <jax_cutlass/arch/wgmma.h>

#include "machine.h"
#include "tensor_core.h"

namespace jax_cutlass::emulator {
namespace {

// A matrix descriptor, and the canonical layouts that the PTX manual gives for it.
class Descriptor {
 public:
  explicit Descriptor(uint64 bits)
      : start_(field(bits, 0)),
        leading_(field(bits, 16)),
        stride_(field(bits, 32)),
        line_bytes_(bits >> 62 == 0 ? 16 : 256 >> (bits >> 62)) {
    if (bits & ~0xc0003fff3fff3fffull) fault("descriptor %llx has reserved or offset bits", bits);
  }

  // The 16 bytes that are half `half` of K in a row of M or N.
  SharedAddress k_major(int row, int half) const {
    const uint32 along_k = half * (line_bytes_ == 16 ? leading_ : 16);
    return swizzle(start_ + row / 8 * stride_ + row % 8 * line_bytes_ + along_k, line_bytes_);
  }

  // The 16 bytes that are rows 8 * group and up at one value of K.
  SharedAddress mn_major(int group, int k) const {
    if (line_bytes_ == 16) return start_ + group * stride_ + k % 8 * 16 + k / 8 * leading_;
    const uint32 groups = line_bytes_ / 16;
    const uint32 along_rows = group / groups * leading_ + group % groups * 16;
    return swizzle(start_ + along_rows + k % 8 * line_bytes_ + k / 8 * stride_, line_bytes_);
  }

 private:
  static uint32 field(uint64 bits, int lowest) { return (bits >> lowest & 0x3fff) << 4; }

  uint32 start_;
  uint32 leading_;
  uint32 stride_;
  uint32 line_bytes_;
};

struct Multiplication {
  std::vector<Line> rows;
  std::vector<Line> columns;
  std::vector<SharedAddress> chunks;

  const char* read(SharedAddress address) {
    chunks.push_back(address);
    return self->block->shared.begin_async_read("wgmma", address, 16);
  }

  std::vector<Line> read(Type type, uint64 bits, bool transposes, int first, int count) {
    if (transposes && bytes_of(type) != 2) fault("wgmma transposes only 16-bit elements");
    const Descriptor descriptor(bits);
    const int per_chunk = 16 / bytes_of(type);
    std::vector<Line> lines(count);
    for (int chunk = 0; chunk < 2 * count; ++chunk) {
      if (transposes) {
        const char* data = read(descriptor.mn_major(first / 8 + chunk / 16, chunk % 16));
        for (int item = 0; item < 8; ++item) {
          lines[chunk / 16 * 8 + item][chunk % 16] = decode(type, data, item);
        }
      } else {
        const char* data = read(descriptor.k_major(first + chunk / 2, chunk % 2));
        for (int item = 0; item < per_chunk; ++item) {
          lines[chunk / 2][chunk % 2 * per_chunk + item] = decode(type, data, item);
        }
      }
    }
    return lines;
  }
};

std::vector<Line> rows_in_registers(Type type) {
  std::vector<Line> rows(16);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int index = 0; index < 4; ++index) {
      decode_register(type, operands_of<WgmmaOperands>(lane).a_registers, index,
                      index / 2 * 4 + lane % 4, rows[index % 2 * 8 + lane / 4]);
    }
  }
  return rows;
}

}  // namespace

void wgmma(const WgmmaForm& form, const WgmmaOperands& operands) {
  if (!converge("wgmma", &operands)) return;
  if (form.n < 8 || form.n > 256 || form.n % (form.a == Type::kInt8 && form.n > 32 ? 16 : 8)) {
    fault("this wgmma has no N of %d", form.n);
  }
  if (!self->warp->has_wgmma_fence) fault("a wgmma needs a wgmma.fence before it");
  std::array<uint32*, kWarpSize> sums;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& held = operands_of<WgmmaOperands>(lane);
    if (held.a != operands.a || held.b != operands.b || held.accumulate != operands.accumulate) {
      fault("lane %d gives wgmma other operands", lane);
    }
    sums[lane] = static_cast<uint32*>(held.d);
  }

  Multiplication work;
  const int first_row = self->index / kWarpSize % 4 * 16;
  work.rows = operands.a_registers
                  ? rows_in_registers(form.a)
                  : work.read(form.a, operands.a, form.transposes_a, first_row, 16);
  work.columns = work.read(form.b, operands.b, form.transposes_b, 0, form.n);
  self->warp->wgmmas.add([work = std::move(work), sums, form, accumulate = operands.accumulate] {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int index = 0; index < form.n / 2; ++index) {
        multiply_add(form.a, work.rows[index / 2 % 2 * 8 + lane / 4],
                     work.columns[index / 4 * 8 + lane % 4 * 2 + index % 2], sums[lane] + index,
                     accumulate);
      }
    }
    for (const SharedAddress chunk : work.chunks) self->block->shared.end_async_read(chunk, 16);
  });
}

void wgmma_wait(int pending) {
  if (!converge("wgmma.wait_group")) return;
  self->warp->wgmmas.wait(pending);
  // The registers are the kernel's again, so the next wgmma needs a new fence.
  if (self->warp->wgmmas.empty()) self->warp->has_wgmma_fence = false;
}

}  // namespace jax_cutlass::emulator

namespace jax_cutlass::arch {

using namespace emulator;

void wgmma_fence() {
  if (converge("wgmma.fence")) self->warp->has_wgmma_fence = true;
}

void wgmma_commit() {
  if (converge("wgmma.commit_group")) self->warp->wgmmas.commit();
}

}  // namespace jax_cutlass::arch
