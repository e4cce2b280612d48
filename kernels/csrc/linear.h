// Linear layers: the product of activations with a packed matrix.
#pragma once

#include "panel.h"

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

inline void linear(Pool& pool, const Linear& op, int tokens);

// Computes each part's sums beside those of the last, and then finishes them as one matrix's.
inline void linear_in_parts(Pool& pool, const Linear& op, int tokens) {
  const Weight& w = op.weight;
  const long width = is_gated(w) ? 2 * w.outputs : w.outputs;
  float* sums = scratch(tokens * width + kPanel, Use::parts);
  Linear part = {.x = op.x, .out = sums, .wanted = op.wanted, .out_stride = width};
  for (int index = 0; index < w.num_parts; ++index) {
    part.weight = w.parts[index];
    linear(pool, part, tokens);
    part.out += part.weight.outputs;
  }
  for_each_token(pool, tokens, [&](long t) {
    if (!any_wanted(op.wanted, t, 1)) return;
    for (int panel = 0; panel < ceil_div(w.outputs, panel_outputs(w)); ++panel) {
      const float* first = sums + t * width + panel * panel_outputs(w);
      const Vec pair[] = {load(first), load(first + (is_gated(w) ? w.outputs : kLanes))};
      finish_panel(op, t, 1, panel, pair, 2);
    }
  });
}

inline void linear(Pool& pool, const Linear& op, int tokens) {
  if (op.weight.parts) return linear_in_parts(pool, op, tokens);
  if (op.weight.quantization) return op.weight.quantization->kernels->linear(pool, op, tokens);
  with_type(op.weight.dtype, [&]<class T>(T) {
    for_each_tile(pool, op, tokens, [&]<int Rows, int Panels>(const Place& place) {
      linear_tile<T, Rows, Panels>(op, place);
    });
  });
}

}  // namespace tailrace::TAILRACE_ISA
