// The one register tile behind every product: weights, Q by K, and probabilities by V.
#pragma once

#include "vec.h"

namespace tailrace::TAILRACE_ISA {

constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;

// out[r][c] = the sum over k of a[r][k] * b(k)[c]. Each sum is one chain in the order of k, so its
// bits do not depend on the tile's shape.
template <int Rows, int Vectors, class LoadB>
ALWAYS_INLINE void multiply_tile(const float* a, long stride, int depth, const LoadB& load_b,
                                 Vec (&out)[Rows][Vectors]) {
  Vec sums[Rows][Vectors] = {};
  for (long k = 0; k < depth; ++k) {
    Vec b[Vectors];
    load_b(k, b);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec x = splat(a[r * stride + k]);
      UNROLL for (int c = 0; c < Vectors; ++c) sums[r][c] = fma(x, b[c], sums[r][c]);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int c = 0; c < Vectors; ++c) out[r][c] = sums[r][c];
  }
}

// Calls body.operator()<min(n, Most)>(), which turns a ragged edge into a compile-time shape.
template <int Most, class Body>
ALWAYS_INLINE void with_size(int n, const Body& body) {
  if constexpr (Most > 1)
    if (n < Most) return with_size<Most - 1>(n, body);
  body.template operator()<Most>();
}

}  // namespace tailrace::TAILRACE_ISA
