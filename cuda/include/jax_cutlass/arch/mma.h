// Warp-level matrix instructions, all of shape 16 x 8 x (8 registers' worth of K).
//
// With g = lane / 4 and t = lane % 4, a[2h + i] holds row g + 8i and b[h] column g, both at the
// register 4h + t along K. d0 and d1 are row g, columns 2t and 2t + 1; d2 and d3 are row g + 8.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass::arch {

#define JC_MMA(shape_and_types, sum, operand, d0, d1, d2, d3)                               \
  asm volatile("mma.sync.aligned." shape_and_types                                          \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
               : sum(d0), sum(d1), sum(d2), sum(d3)                                         \
               : operand(a[0]), operand(a[1]), operand(a[2]), operand(a[3]), operand(b[0]), \
                 operand(b[1]))

template <class A, class B, class Sum, class Register>
JC_DEVICE void mma(Sum& d0, Sum& d1, Sum& d2, Sum& d3, const Register (&a)[4],
                   const Register (&b)[2]) {
  if constexpr (kSame<A, Float16>) {
    JC_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f", "r", d0, d1, d2, d3);
  } else if constexpr (kSame<A, BFloat16>) {
    JC_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", "r", d0, d1, d2, d3);
  } else if constexpr (kSame<A, TFloat32>) {
    JC_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", "r", d0, d1, d2, d3);
  } else if constexpr (kSame<A, int8>) {
    JC_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r", "r", d0, d1, d2, d3);
  } else if constexpr (kSame<A, double>) {
#if __CUDA_ARCH__ >= 900
    JC_MMA("m16n8k8.row.col.f64.f64.f64.f64", "+d", "d", d0, d1, d2, d3);
#else
    const auto quarter = [](double& left, double& right, double row, double column) {
      asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                   : "+d"(left), "+d"(right)
                   : "d"(row), "d"(column));
    };
    quarter(d0, d1, a[0], b[0]);
    quarter(d2, d3, a[1], b[0]);
    quarter(d0, d1, a[2], b[1]);
    quarter(d2, d3, a[3], b[1]);
#endif
  } else {
    // The fp8 instructions keep too few bits to carry a long sum, so each starts from zero.
    float p0 = 0, p1 = 0, p2 = 0, p3 = 0;
    if constexpr (kSame<A, Float8E4M3> && kSame<B, Float8E4M3>) {
      JC_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f", "r", p0, p1, p2, p3);
    } else if constexpr (kSame<A, Float8E4M3>) {
      JC_MMA("m16n8k32.row.col.f32.e4m3.e5m2.f32", "+f", "r", p0, p1, p2, p3);
    } else if constexpr (kSame<B, Float8E4M3>) {
      JC_MMA("m16n8k32.row.col.f32.e5m2.e4m3.f32", "+f", "r", p0, p1, p2, p3);
    } else {
      JC_MMA("m16n8k32.row.col.f32.e5m2.e5m2.f32", "+f", "r", p0, p1, p2, p3);
    }
    d0 += p0;
    d1 += p1;
    d2 += p2;
    d3 += p3;
  }
}

#undef JC_MMA

}  // namespace jax_cutlass::arch
