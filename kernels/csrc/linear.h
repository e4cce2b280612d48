// Products with packed weights, and look-ups in them.
#pragma once

#include "tile.h"

namespace tailrace::TAILRACE_ISA {

constexpr int kPanel = 2 * kLanes;
constexpr int kTilePanels = kTileVectors / 2;
constexpr int kPrefetchBytes = 2048;
constexpr int kRowBlockBytes = 384 << 10;  // activations that stay in L2 while panels pass

template <class T>
ALWAYS_INLINE void widen(const T* channels, Vec* two) {
  two[0] = load(channels);
  two[1] = load(channels + kLanes);
}

ALWAYS_INLINE void widen(const Bfloat* channels, Vec* two) {
  const Bits pairs = read<Bits>(channels);
  two[0] = Vec(pairs << 16);
  two[1] = Vec(pairs & 0xffff0000);
}

ALWAYS_INLINE Vec gelu(Vec x) { return x * sigmoid(1.59576912f * fma(0.044715f * x, x * x, x)); }

// Bias, activation and residual for one row of one panel.
ALWAYS_INLINE void finish_panel(const Linear& op, long row, int panel, Vec first, Vec second) {
  const Weight& w = op.weight;
  const auto put = [&](int column, Vec v) INLINE_LAMBDA {
    const int count = w.outputs - column;
    const long at = row * w.outputs + column;
    if (count <= 0) return;
    store_first(op.out + at, op.residual ? v + load_first(op.residual + at, count) : v, count);
  };
  if (w.bias) {
    first += load(w.bias + panel * kPanel);
    second += load(w.bias + panel * kPanel + kLanes);
  }
  if (w.activation == Activation::swiglu) return put(panel * kLanes, first * sigmoid(first) * second);
  if (w.activation == Activation::gelu) first = gelu(first), second = gelu(second);
  put(panel * kPanel, first);
  put(panel * kPanel + kLanes, second);
}

template <class T, int Rows, int Panels>
void linear_tile(const Linear& op, long row, int panel) {
  const long depth = op.weight.inputs;
  const T* panels = static_cast<const T*>(op.weight.panels) + panel * depth * kPanel;
  Vec sums[Rows][2 * Panels];
  const auto load_weights = [&](long k, Vec* b) INLINE_LAMBDA {
    UNROLL for (int p = 0; p < Panels; ++p) {
      const T* channels = panels + (p * depth + k) * kPanel;
      __builtin_prefetch(reinterpret_cast<const char*>(channels) + kPrefetchBytes);
      widen(channels, b + 2 * p);
    }
  };
  multiply_tile(op.x + row * depth, depth, depth, load_weights, sums);
  _Pragma("GCC unroll 1") for (int i = 0; i < Rows * Panels; ++i) {
    const int r = i / Panels, p = i % Panels;
    finish_panel(op, row + r, panel + p, sums[r][2 * p], sums[r][2 * p + 1]);
  }
}

inline void linear(Pool& pool, const Linear& op, int tokens) {
  const Weight& w = op.weight;
  const int panels = ceil_div(w.outputs, w.activation == Activation::swiglu ? kLanes : kPanel);
  const int groups = ceil_div(panels, kTilePanels);
  const int tiles = ceil_div(tokens, kTileRows);
  const int blocks = ceil_div(tiles, max(8, kRowBlockBytes / (w.inputs * 4 * kTileRows)));
  with_type(w.dtype, [&]<class T>(T) {
    pool.run(blocks * groups, [&](int piece) {
      const int block = piece / groups, panel = piece % groups * kTilePanels;
      for (long tile = tiles * block / blocks; tile < tiles * (block + 1) / blocks; ++tile) {
        // Tiles of even height: a last one of a single row would wait on its own additions.
        const long row = tokens * tile / tiles, end = tokens * (tile + 1) / tiles;
        with_size<kTileRows>(end - row, [&]<int Rows>() {
          with_size<kTilePanels>(panels - panel,
                                 [&]<int Panels>() { linear_tile<T, Rows, Panels>(op, row, panel); });
        });
      }
    });
  });
}

// Reads the packed table, so that a model with a tied output head keeps one copy of it.
inline void embed(Pool& pool, const Embed& op, int tokens) {
  const long width = op.table.inputs;
  with_type(op.table.dtype, [&]<class T>(T) {
    pool.run(tokens, [&](int token) {
      const int id = op.ids[token], channel = id % kPanel;
      const T* panel = static_cast<const T*>(op.table.panels) + id / kPanel * width * kPanel;
      for (long k = 0, at = token * width; k < width; ++k, ++at) {
        Vec two[2];
        widen(panel + k * kPanel, two);
        op.out[at] = two[channel / kLanes][channel % kLanes] + (op.residual ? op.residual[at] : 0);
      }
    });
  });
}

}  // namespace tailrace::TAILRACE_ISA
