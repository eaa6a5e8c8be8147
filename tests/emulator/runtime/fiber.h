// Threads of a kernel that take turns on one thread of the host.
#pragma once

namespace jax_cutlass::emulator {

// Where a fiber, or its scheduler, goes on.
struct Context {
  void* words[5];
};

// The start of fiber `index`, whose stack is made once and then reused. `body` must not return, and
// is the same at every call.
Context fresh_fiber(int index, void (*body)());

void switch_context(Context& from, Context& to);
[[noreturn]] void resume(Context& context);

}  // namespace jax_cutlass::emulator
