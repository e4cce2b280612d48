// Linear layers: the product of activations with a packed matrix.
#pragma once

#include "panel.h"
#include "quantized.h"

namespace tailrace::TAILRACE_ISA {

template <class T, int Rows, int Panels>
void linear_tile(const Linear& op, const Place& place) {
  const long depth = op.weight.inputs;
  const long panel_size = depth * kPanel;
  const long stride = place.panel_stride * panel_size;
  const T* panels = static_cast<const T*>(op.weight.panels) + place.panel * panel_size;
  WeightPrefetcher<Panels, kRun * kPanel * sizeof(T)> prefetch(panels, panel_size * sizeof(T),
                                                               place);
  const T* runs[Panels] = {};
  const auto next_weights = [&](long run, long i) INLINE_LAMBDA {
    if (i == 0) {
      prefetch();
      UNROLL for (int p = 0; p < Panels; ++p) runs[p] = opaque(panels + p * stride + run * kPanel);
    }
    return [&, i](int c) INLINE_LAMBDA { return widen(runs[c / 2] + i * kPanel, c % 2); };
  };
  Vec sums[Rows][2 * Panels] = {};
  multiply_tile(op.x + place.row * depth, depth, depth, next_weights, sums);
  // finish_tile gets a copy, because taking the address of `sums` would push them out of registers.
  Vec stored[Rows][2 * Panels];
  for_each_sum<Rows, 2 * Panels>([&](int r, int c) INLINE_LAMBDA { stored[r][c] = sums[r][c]; });
  finish_tile(op, place, stored);
}

inline void linear(Pool& pool, const Linear& op, int tokens) {
  if (op.weight.bits == 8) return quantized_linear<8>(pool, op, tokens);
  if (op.weight.bits == 4) return quantized_linear<4>(pool, op, tokens);
  with_type(op.weight.dtype, [&]<class T>(T) {
    for_each_tile(pool, op, tokens, [&]<int Rows, int Panels>(const Place& place) {
      linear_tile<T, Rows, Panels>(op, place);
    });
  });
}

}  // namespace tailrace::TAILRACE_ISA
