// LoRA: each token's low-rank update B (A x), from the token's own adapter only.
#pragma once

#include "linear.h"

namespace tailrace::TAILRACE_ISA {

// The token's adapter, or null if it has none that changes this matrix.
inline const Adapter* adapter_of(const Lora& op, int token) {
  const int number = op.adapter_of_row[op.rows[token]];
  if (number <= 0 || number >= op.table.size) return nullptr;
  const Adapter* adapter = op.table.adapters + number;
  return adapter->a.panels ? adapter : nullptr;
}

// Multiplies at most kTileRows tokens by one of `shares` equal shares of a matrix's panels.
inline void multiply_share(const Linear& op, int tokens, int share, int shares) {
  const int panels = ceil_div(op.weight.outputs, kPanel);
  const int begin = panels * share / shares;
  const int end = panels * (share + 1) / shares;
  with_type(op.weight.dtype, [&]<class T>(T) {
    with_size<kTileRows>(tokens, [&]<int Rows>() {
      constexpr int kMaxPanels = Rows == 1 ? 4 : kTilePanels;
      for (int panel = begin; panel < end; panel += kMaxPanels)
        with_size<kMaxPanels>(end - panel, [&]<int Panels>() {
          const Place place = {
              .row = 0, .panel = panel, .panel_stride = 1, .tile_index = 0, .num_tiles = 1};
          linear_tile<T, Rows, Panels>(op, place);
        });
    });
  });
}

// Calls body(adapter, first, count, share, shares) for each group of at most kTileRows adjacent
// tokens that use one adapter. When tokens are few, `shares` threads divide each group's outputs.
template <class Body>
void for_each_adapter_group(Pool& pool, const Lora& op, int tokens, const Body& body) {
  const int spans = ceil_div(tokens, kTileRows);
  const int shares = ceil_div(pool.threads(), spans);
  pool.run(spans * shares, [&](int piece) {
    int first = piece / shares * kTileRows;
    const int end = min(tokens, first + kTileRows);
    while (first < end) {
      const Adapter* adapter = adapter_of(op, first);
      int count = 1;
      while (first + count < end && adapter_of(op, first + count) == adapter) ++count;
      if (any_wanted(op.wanted, first, count)) body(adapter, first, count, piece % shares, shares);
      first += count;
    }
  });
}

inline void lora(Pool& pool, const Lora& op, int tokens) {
  const long max_rank = op.table.max_rank;
  const long outputs = op.table.outputs;
  float* shrunk = scratch(tokens * max_rank);

  const auto shrink = [&](const Adapter* adapter, long first, int count, int share, int shares) {
    if (!adapter) return;
    const float* x = op.x + first * adapter->a.inputs;
    multiply_share({x, adapter->a, shrunk + first * max_rank}, count, share, shares);
  };
  const auto expand = [&](const Adapter* adapter, long first, int count, int share, int shares) {
    float* out = op.out + first * outputs;
    if (adapter) {
      multiply_share({shrunk + first * max_rank, adapter->b, out}, count, share, shares);
    } else if (share == 0) {
      // Adding -0 changes no bit of any sum, whereas adding +0 would turn a -0 into +0.
      for (long i = 0; i < count * outputs; ++i) out[i] = -0.f;
    }
  };
  for_each_adapter_group(pool, op, tokens, shrink);
  for_each_adapter_group(pool, op, tokens, expand);
}

}  // namespace tailrace::TAILRACE_ISA
