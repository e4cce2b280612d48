// The register tile: a small block of sums that stays in registers while a product runs along its
// inner dimension. Every product uses it: linear layers, Q by K, and probabilities by V.
#pragma once

#include "vec.h"

namespace tailrace::TAILRACE_ISA {

constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int kRun = 8;  // a run is this many steps of a tile's inner loop, unrolled

// sums[r][c] += a(r) * b(c). The shorter side is held in registers, and the longer one is loaded
// one value at a time.
template <class Sum, int Rows, int Vectors, class A, class B>
ALWAYS_INLINE void add_outer_product(Sum (&sums)[Rows][Vectors], const A& a, const B& b) {
  decltype(a(0)) held[Rows < Vectors ? Rows : Vectors];
  if constexpr (Rows < Vectors) {
    UNROLL for (int r = 0; r < Rows; ++r) held[r] = a(r);
    UNROLL for (int c = 0; c < Vectors; ++c) {
      const auto loaded = b(c);
      UNROLL for (int r = 0; r < Rows; ++r) sums[r][c] = add_product(sums[r][c], held[r], loaded);
    }
  } else {
    UNROLL for (int c = 0; c < Vectors; ++c) held[c] = b(c);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const auto loaded = a(r);
      UNROLL for (int c = 0; c < Vectors; ++c)
        sums[r][c] = add_product(sums[r][c], loaded, held[c]);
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

// Returns `value`, but hides from the optimizer where it came from. In an unrolled loop the
// compiler would otherwise compute every address beforehand, and keep them all on the stack.
template <class T>
ALWAYS_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

// sums[r][c] += the sum over k of a[r][k] * b[k][c]. The rows of `a` are `stride` apart.
//
// next_b(run, i) is called for each k = run + i in order, where `run` is a multiple of kRun. It
// returns a function from c to b[k][c]. Each sum adds its terms in the order of k, so its bits do
// not depend on the tile's shape.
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

// Whether any of `count` tokens from `first` on needs its output.
ALWAYS_INLINE bool any_wanted(const int32_t* wanted, int first, int count) {
  if (!wanted) return true;
  for (int i = 0; i < count; ++i)
    if (wanted[first + i]) return true;
  return false;
}

// Calls body.operator()<min(n, Max)>(), so that a partial tile also has a compile-time shape.
template <int Max, class Body>
ALWAYS_INLINE void with_size(int n, const Body& body) {
  if constexpr (Max > 1)
    if (n < Max) return with_size<Max - 1>(n, body);
  body.template operator()<Max>();
}

}  // namespace tailrace::TAILRACE_ISA
