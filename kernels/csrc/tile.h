// The one register tile behind every product: weights, Q by K, and probabilities by V.
#pragma once

#include "vec.h"

namespace tailrace::TAILRACE_ISA {

constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int kRun = 8;  // steps of a tile's loop that are unrolled

// sums[r][c] += a(r) * b(c). The shorter side stays in registers while the longer one passes.
template <class Sum, int Rows, int Vectors, class A, class B>
ALWAYS_INLINE void add_outer_product(Sum (&sums)[Rows][Vectors], const A& a, const B& b) {
  decltype(a(0)) held[Rows < Vectors ? Rows : Vectors];
  if constexpr (Rows < Vectors) {
    UNROLL for (int r = 0; r < Rows; ++r) held[r] = a(r);
    UNROLL for (int c = 0; c < Vectors; ++c) {
      const auto passing = b(c);
      UNROLL for (int r = 0; r < Rows; ++r) sums[r][c] = add_product(sums[r][c], held[r], passing);
    }
  } else {
    UNROLL for (int c = 0; c < Vectors; ++c) held[c] = b(c);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const auto passing = a(r);
      UNROLL for (int c = 0; c < Vectors; ++c) sums[r][c] = add_product(sums[r][c], passing, held[c]);
    }
  }
}

// Calls body(r, c) for each sum of a tile. Unrolled, so that the sums can stay in registers.
template <int Rows, int Vectors, class Body>
ALWAYS_INLINE void for_each_sum(const Body& body) {
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int c = 0; c < Vectors; ++c) body(r, c);
  }
}

// Hides where a value came from. In an unrolled loop the compiler would otherwise work out every
// address beforehand, and keep them on the stack.
template <class T>
ALWAYS_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

// sums[r][c] += the sum over k of a[r][k] * b[k][c]. next_b(run, i) is called for each k = run + i in
// turn, with `run` a multiple of kRun, and returns a function of c. Each sum is one chain in the
// order of k, so its bits do not depend on the tile's shape.
template <int Rows, int Vectors, class NextB>
ALWAYS_INLINE void multiply_tile(const float* a, long stride, int depth, const NextB& next_b,
                                 Vec (&sums)[Rows][Vectors]) {
  const float* rows[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) rows[r] = a + r * stride;
  const auto step = [&](long run, long i) INLINE_LAMBDA {
    add_outer_product(sums, [&](int r) INLINE_LAMBDA { return splat(rows[r][i]); }, next_b(run, i));
  };
  long run = 0;
  for (; run + kRun <= depth; run += kRun) {
    UNROLL for (int i = 0; i < kRun; ++i) step(run, i);
    UNROLL for (int r = 0; r < Rows; ++r) rows[r] = opaque(rows[r] + kRun);
  }
  NO_UNROLL for (int i = 0; i < depth - run; ++i) step(run, i);
}

ALWAYS_INLINE bool any_wanted(const int32_t* wanted, int first, int count) {
  if (!wanted) return true;
  for (int i = 0; i < count; ++i)
    if (wanted[first + i]) return true;
  return false;
}

// Calls body.operator()<min(n, Most)>(), which turns a ragged edge into a compile-time shape.
template <int Most, class Body>
ALWAYS_INLINE void with_size(int n, const Body& body) {
  if constexpr (Most > 1)
    if (n < Most) return with_size<Most - 1>(n, body);
  body.template operator()<Most>();
}

}  // namespace tailrace::TAILRACE_ISA
