// swapcontext makes a system call, so it only starts a fiber. GCC's own jumps do the switching.
#include "fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <new>
#include <vector>

namespace jax_cutlass::emulator {
namespace {

constexpr size_t kStackBytes = 512 << 10;
constexpr size_t kGuardBytes = 64 << 10;

std::vector<Context> starts;
ucontext_t creator;
void (*fiber_body)();

[[gnu::noinline]] void return_to_creator() { setcontext(&creator); }

// This frame stays at the bottom of the stack, so a fiber can start again from any state.
void fiber_main() {
  if (__builtin_setjmp(starts.back().words) == 0) return_to_creator();
  fiber_body();
  __builtin_trap();
}

void add_fiber() {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED || mprotect(stack, kGuardBytes, PROT_NONE) != 0) throw std::bad_alloc();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  // Staggered, or the lanes of a warp would evict each other from the host's cache.
  context.uc_stack.ss_size = kStackBytes - starts.size() % 32 * 1152;
  makecontext(&context, fiber_main, 0);
  starts.emplace_back();
  swapcontext(&creator, &context);
}

}  // namespace

Context fresh_fiber(int index, void (*body)()) {
  fiber_body = body;
  while (std::ssize(starts) <= index) add_fiber();
  return starts[index];
}

[[gnu::noipa]] void resume(Context& context) { __builtin_longjmp(context.words, 1); }

[[gnu::noipa]] void switch_context(Context& from, Context& to) {
  if (__builtin_setjmp(from.words) == 0) resume(to);
}

}  // namespace jax_cutlass::emulator
