// Ops that work on each value alone: gates, scaling and soft caps.
#pragma once

#include "vec.h"

namespace tailrace::TAILRACE_ISA {

ALWAYS_INLINE Vec apply_formula(Formula formula, Vec x, Vec y, float constant) {
  switch (formula) {
    case Formula::product:
      return x * y;
    case Formula::sigmoid_gate:
      return x * sigmoid(y);
    case Formula::silu_gate:
      return x * silu(y);
    case Formula::scaled_sum:
      return (x + y) * constant;
    default:
      return soft_cap(x, constant);
  }
}

// It takes a copy of `op`, which its stores cannot alias.
inline void pointwise_row(const Pointwise op, long token) {
  const float* x = row_of(op.x, token);
  const float* y = op.y.data ? row_of(op.y, token) : nullptr;
  float* out = op.out + token * op.width;
  for (int i = 0; i < op.width; i += kLanes) {
    const int count = op.width - i;
    Vec other = {};
    if (y) other = op.y_width == 1 ? splat(y[0]) : load_first(y + i, count);
    const Vec result = apply_formula(op.formula, load_first(x + i, count), other, op.constant);
    store_first(out + i, result, count);
  }
}

inline void pointwise(Pool& pool, const Pointwise& op, int tokens) {
  for_each_token(pool, tokens, [&](long t) { pointwise_row(op, t); });
}

}  // namespace tailrace::TAILRACE_ISA
