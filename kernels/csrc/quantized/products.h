// Products with quantized matrices.
//
// For a few tokens, codes are decoded in registers as they arrive from memory. For more, each panel
// is unpacked once, and all the tokens share it. Both ways give the same bits.
#pragma once

#include "codes.h"

namespace tailrace::TAILRACE_ISA {

constexpr int kFewTokens = 3;
constexpr int kStreams = 2;  // the panels that one token reads at once

template <class Codes, int GroupSize, int Rows, int Panels>
void packed_tile(const Linear& op, const InputGroup<typename Codes::Math, GroupSize>* x,
                 const Place& place) {
  using Reader = PanelReader<Codes, GroupSize>;
  constexpr int kLines = Reader::kGroupBytes / kCacheLine + 1;  // with the group's scales
  constexpr int kSteps = GroupSize / kInputsPerStep<typename Codes::Math>;
  constexpr int kDistance = 4608 / Panels;  // in bytes; measured on Zen 3
  const Quantization q = *op.weight.quantization;
  const Dtype dtype = op.weight.dtype;
  const long groups = q.depth / GroupSize;
  Reader readers[Panels];
  UNROLL for (int p = 0; p < Panels; ++p)
    readers[p] = Reader(op.weight, place.panel + p * place.panel_stride);
  Vec sums[Panels][Rows][2] = {};
  x += place.row * groups;
  for (const auto* end = x + groups; x < end; ++x) {
    UNROLL for (int p = 0; p < Panels; ++p) {
      GroupScales scales;
      const char* group = readers[p].next(q, dtype, scales);
      // Prefetches are spread over the steps, because a burst of them would stall the core.
      const auto codes = [&](int step, int c) INLINE_LAMBDA {
        const int end = c == 0 ? (step + 1) * kLines / kSteps : 0;
        UNROLL for (int line = step * kLines / kSteps; line < end; ++line)
          __builtin_prefetch(group + kDistance + line * kCacheLine);
        return Codes::read(group, step, c);
      };
      add_group(sums[p], x, groups, codes, scales);
    }
  }
  // finish_tile gets a copy, because taking the address of `sums` would push them out of registers.
  Vec stored[Rows][2 * Panels];
  for_each_sum<Rows, 2 * Panels>(
      [&](int r, int c) INLINE_LAMBDA { stored[r][c] = sums[c / 2][r][c % 2]; });
  finish_tile(op, place, stored);
}

template <class Math, int GroupSize, int Rows>
void unpacked_tile(const Linear& op, const InputGroup<Math, GroupSize>* x,
                   const UnpackedGroup<Math, GroupSize>* group, const Place& place) {
  const Quantization& q = *op.weight.quantization;
  const long groups = q.depth / GroupSize;
  // Meanwhile, each tile fetches its own part of the next panel.
  const long bytes_per_group = ceil_div(q.panel_bytes, place.num_tiles * groups);
  const char* fetched = static_cast<const char*>(op.weight.panels) +
                        (place.panel + 1) * q.panel_bytes +
                        place.tile_index * groups * bytes_per_group;
  const char* due = fetched;
  Vec sums[Rows][2] = {};
  x += place.row * groups;
  for (const auto* end = x + groups; x < end; ++x, ++group) {
    for (due += bytes_per_group; fetched < due; fetched += kCacheLine)
      __builtin_prefetch(fetched, 0, 2);
    const auto codes = [&](int step, int c) INLINE_LAMBDA { return group->codes[step][c]; };
    add_group(sums, x, groups, codes, group->scales);
  }
  finish_tile(op, place, sums);
}

template <class Codes, int GroupSize>
void linear_with(Pool& pool, const Linear& op, int tokens) {
  using Math = typename Codes::Math;
  using Inputs = InputGroup<Math, GroupSize>;
  const Weight& w = op.weight;
  const long groups = w.quantization->depth / GroupSize;
  const long row_bytes = groups * sizeof(Inputs);
  Inputs* x = reinterpret_cast<Inputs*>(scratch(tokens * row_bytes / 4));
  for_each_token(pool, tokens,
                 [&](long t) { round_token(op.x + t * w.inputs, w, x + t * groups); });

  const auto packed = [&]<int Rows, int Panels>(const Place& place) {
    packed_tile<Codes, GroupSize, Rows, Panels>(op, x, place);
  };
  if (tokens == 1) return cover<1, kStreams>(pool, op, tokens, row_bytes, packed);
  if (tokens <= kFewTokens) return cover<kFewTokens, 1>(pool, op, tokens, row_bytes, packed);

  const UnpackedGroup<Math, GroupSize>* panel = nullptr;
  const auto unpacked = [&, panel]<int Rows, int>(const Place& place) mutable {
    if (!panel) panel = unpack_panel<Codes, GroupSize>(w, place.panel);
    unpacked_tile<Math, GroupSize, Rows>(op, x, panel, place);
  };
  cover<kTileRows, 1>(pool, op, tokens, row_bytes, unpacked);
}

inline void quantized_linear(Pool& pool, const Linear& op, int tokens) {
  with_codes(*op.weight.quantization, [&]<class Codes, int GroupSize>() {
    linear_with<Codes, GroupSize>(pool, op, tokens);
  });
}

}  // namespace tailrace::TAILRACE_ISA
