// What plain and quantized matrix products share: tiling, prefetching, the bias and the activation.
#pragma once

#include "tile.h"

namespace tailrace::TAILRACE_ISA {

constexpr int kPanel = 2 * kLanes;  // the output channels in a panel
constexpr int kTilePanels = kTileVectors / 2;
// Tokens are taken in blocks of this many bytes, which stay in L2 while all the panels are read.
constexpr int kRowBlockBytes = 192 << 10;

// Loads the first (0) or the second (1) vector of a panel's channels, as float32.
template <class T>
ALWAYS_INLINE Vec widen(const T* channels, int which) {
  return load(channels + which * kLanes);
}

ALWAYS_INLINE Vec widen(const Bfloat* channels, int which) {
  const Bits pairs = read<Bits>(channels);
  return Vec(which ? pairs & 0xffff0000 : pairs << 16);
}

// GELU's tanh approximation, written with a sigmoid.
ALWAYS_INLINE Vec gelu(Vec x) { return x * sigmoid(1.59576912f * fma(0.044715f * x, x * x, x)); }

ALWAYS_INLINE bool is_gated(const Weight& w) { return w.activation >= Activation::swiglu; }

// The outputs that one panel gives.
ALWAYS_INLINE int panel_outputs(const Weight& w) { return is_gated(w) ? kLanes : kPanel; }

ALWAYS_INLINE Vec activate(const Weight& w, Vec x) {
  if (w.activation == Activation::gelu) return gelu(x);
  if (w.activation == Activation::relu2) return max(x, Vec{}) * x;
  return x;
}

ALWAYS_INLINE Vec activate(const Weight& w, Vec gate, Vec up) {
  if (w.activation == Activation::swiglu) return silu(gate) * up;
  if (w.activation == Activation::geglu) return gelu(gate) * up;
  gate = min(gate, splat(w.limit));
  up = max(min(up, splat(w.limit)), splat(-w.limit));
  return gate * sigmoid(gate * w.alpha) * (up + 1);
}

// Where a tile lies in the output.
struct Place {
  long row;          // its first token
  int panel;         // its first panel
  int panel_stride;  // how many panels lie from one of its panels to the next
  // One thread runs `num_tiles` tiles of different tokens over the same panels.
  int tile_index;
  int num_tiles;
};

// Applies the bias, `add` and the activation to `rows` rows of one panel's sums, and stores them.
// Each row has two vectors of sums, and rows are `stride` vectors apart.
inline void finish_panel(const Linear& op, long row, int rows, int panel, const Vec* sums,
                         int stride) {
  const Weight w = op.weight;
  const bool gated = is_gated(w);
  const int column = panel * panel_outputs(w);
  const int count = w.outputs - column;
  const long out_stride = op.out_stride ? op.out_stride : w.outputs;
  float* out = op.out + row * out_stride + column;
  for (int r = 0; r < rows; ++r, sums += stride, out += out_stride) {
    Vec first = sums[0];
    Vec second = sums[1];
    if (w.bias) {
      first += load(w.bias + panel * kPanel);
      second += load(w.bias + panel * kPanel + kLanes);
    }
    if (op.add) {
      // A row of `add` is in the order of the unpacked matrix: all of the gate, then all of up.
      const float* add = op.add + (row + r) * w.outputs * (gated ? 2 : 1) + column;
      first += load_first(add, count);
      if (gated) {
        second += load_first(add + w.outputs, count);
      } else if (count > kLanes) {
        second += load_first(add + kLanes, count - kLanes);
      }
    }
    if (gated) {
      store_first(out, activate(w, first, second), count);
      continue;
    }
    store_first(out, activate(w, first), count);
    if (count > kLanes) store_first(out + kLanes, activate(w, second), count - kLanes);
  }
}

template <int Rows, int Vectors>
ALWAYS_INLINE void finish_tile(const Linear& op, const Place& place,
                               const Vec (&sums)[Rows][Vectors]) {
  for (int p = 0; p < Vectors / 2; ++p)
    finish_panel(op, place.row, Rows, place.panel + p * place.panel_stride, &sums[0][2 * p],
                 Vectors);
}

// Prefetches a tile's weights. Each call stands for `RunBytes` of each of the tile's panels.
//
// A tile that is alone on its panels fetches a fixed distance ahead of itself. Tiles that share
// their panels find them in the cache, so each fetches its own part of the next panels instead.
template <int Panels, int RunBytes>
struct WeightPrefetcher {
  static constexpr int kLines = ceil_div(RunBytes, kCacheLine);
  static constexpr int kDistance = 3072 / Panels;  // a core can have about 3 KB of loads in flight

  WeightPrefetcher(const void* panels, long panel_bytes, const Place& place)
      : address(static_cast<const char*>(panels)),
        stride(place.panel_stride * panel_bytes),
        step(ceil_div(RunBytes / kLines, place.num_tiles)) {
    address += place.num_tiles > 1
                   ? panel_bytes + place.tile_index * ceil_div(panel_bytes, place.num_tiles)
                   : kDistance;
  }

  ALWAYS_INLINE void operator()() {
    UNROLL for (int line = 0; line < kLines; ++line, address = opaque(address + step)) {
      UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(address + p * stride);
    }
  }

  ALWAYS_INLINE void skip(int bytes) { address += step * bytes * kLines / RunBytes; }

  const char* address;
  long stride, step;
};

// Covers the output with tiles, and calls tile.operator()<Rows, Panels>(place) for each.
//
// A tile's panels lie far apart, and each is followed in memory by a panel of the next tile. So a
// thread reads memory as a few long sequential streams. The tiles that share their panels also
// share one copy of `tile`, which may keep state. `row_bytes` is the size of a token's inputs.
template <int MaxRows, int MaxPanels, class Tile>
void cover(Pool& pool, const Linear& op, int tokens, long row_bytes, const Tile& tile) {
  const Weight& w = op.weight;
  const int panels = ceil_div(w.outputs, panel_outputs(w));
  const int panel_groups = max(ceil_div(panels, MaxPanels), min(panels, pool.threads()));
  const int row_tiles = ceil_div(tokens, MaxRows);
  const int row_blocks = ceil_div(row_tiles, max<int>(8, kRowBlockBytes / row_bytes / MaxRows));
  // Rows are spread evenly, because a last tile of one row would stall on its own additions.
  const int height = tokens / row_tiles;
  const int num_taller = tokens % row_tiles;
  pool.run(row_blocks * panel_groups, [&](int piece) {
    const int block = piece / panel_groups;
    const int panel = piece % panel_groups;
    const int first = row_tiles * block / row_blocks;
    const int num_tiles = row_tiles * (block + 1) / row_blocks - first;
    Tile own = tile;
    with_size<MaxPanels>(ceil_div(panels - panel, panel_groups), [&]<int Panels>() {
      for (int index = 0, t = first; index < num_tiles; ++index, ++t) {
        const int row = t * height + min(t, num_taller);
        const int rows = height + (t < num_taller);
        if (!any_wanted(op.wanted, row, rows)) continue;
        with_size<MaxRows>(rows, [&]<int Rows>() {
          own.template operator()<Rows, Panels>(Place{row, panel, panel_groups, index, num_tiles});
        });
      }
    });
  });
}

// Chooses the tile's shape. A product with few tokens is bound by memory, which is fastest when
// several streams are read at once, so its tiles take more panels.
template <class Tile>
void for_each_tile(Pool& pool, const Linear& op, int tokens, const Tile& tile) {
  const long row_bytes = op.weight.inputs * sizeof(float);
  if (tokens == 1) return cover<1, 4>(pool, op, tokens, row_bytes, tile);
  if (tokens <= 3) return cover<3, 2>(pool, op, tokens, row_bytes, tile);
  cover<kTileRows, kTilePanels>(pool, op, tokens, row_bytes, tile);
}

}  // namespace tailrace::TAILRACE_ISA
