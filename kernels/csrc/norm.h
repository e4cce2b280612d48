// RMSNorm and LayerNorm.
#pragma once

#include "vec.h"

namespace tailrace::TAILRACE_ISA {

// A LayerNorm if `bias` is given, else an RMSNorm. `out` may be `x`.
inline void norm_row(const float* x, const float* weight, const float* bias, float* out, int width,
                     float eps) {
  Vec sum = {};
  Vec squares = {};
  if (bias)
    for (int i = 0; i < width; i += kLanes) sum += load_first(x + i, width - i);
  const float mean = sum_lanes(sum) / width;
  for (int i = 0; i < width; i += kLanes) {
    const Vec centred = load_first(x + i, width - i, mean) - mean;
    squares = fma(centred, centred, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + eps);
  for (int i = 0; i < width; i += kLanes) {
    const int count = width - i;
    const Vec v = (load_first(x + i, count) - mean) * scale * load_first(weight + i, count);
    store_first(out + i, bias ? v + load_first(bias + i, count) : v, count);
  }
}

inline void norm(Pool& pool, const Norm& op, int tokens) {
  for_each_token(pool, tokens, [&](long t) {
    const long start = t * op.width;
    float* x = row_of(op.x, t);
    if (op.add)
      for (int i = 0; i < op.width; ++i) x[i] += op.add[start + i];
    for (int i = 0; i < op.width; i += op.group_size) {
      const float* bias = op.bias ? op.bias + i : nullptr;
      norm_row(x + i, op.weight + i, bias, op.out + start + i, op.group_size, op.eps);
    }
  });
}

}  // namespace tailrace::TAILRACE_ISA
