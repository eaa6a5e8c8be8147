// Brings a launch plan of an earlier version up to date.
#pragma once

#include "plan.h"

namespace jax_cutlass::ffi {

// Version 1 counts a byte for a 4-bit element, and does not list its in-place pairs.
void migrate_version_1(Plan& plan);

}  // namespace jax_cutlass::ffi
