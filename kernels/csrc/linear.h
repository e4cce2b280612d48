// Products with packed weights.
#pragma once

#include "panel.h"
#include "quantized.h"

namespace tailrace::TAILRACE_ISA {

template <class T, int Rows, int Panels>
void linear_tile(const Linear& op, const Place& place) {
  const long depth = op.weight.inputs, row = place.row, panel = place.panel;
  const T* panels = static_cast<const T*>(op.weight.panels) + panel * depth * kPanel;
  Vec sums[Rows][2 * Panels];
  Lookahead look_ahead(panels, Panels * depth * kPanel * sizeof(T), depth, place);
  const auto load_weights = [&](long k, Vec* b) INLINE_LAMBDA {
    if constexpr (Rows > kFewRows) look_ahead();
    UNROLL for (int p = 0; p < Panels; ++p) widen(panels + (p * depth + k) * kPanel, b + 2 * p);
  };
  multiply_tile(op.x + row * depth, depth, depth, load_weights, sums);
  _Pragma("GCC unroll 1") for (int i = 0; i < Rows * Panels; ++i) {
    const int r = i / Panels, p = i % Panels;
    finish_panel(op, row + r, panel + p, sums[r][2 * p], sums[r][2 * p + 1]);
  }
}

inline void linear(Pool& pool, const Linear& op, int tokens) {
  if (op.weight.bits == 8) return quantized_linear<8>(pool, op, tokens);
  if (op.weight.bits == 4) return quantized_linear<4>(pool, op, tokens);
  with_type(op.weight.dtype, [&]<class T>(T) {
    for_each_tile(pool, op.weight, tokens, [&]<int Rows, int Panels>(const Place& place) {
      linear_tile<T, Rows, Panels>(op, place);
    });
  });
}

}  // namespace tailrace::TAILRACE_ISA
