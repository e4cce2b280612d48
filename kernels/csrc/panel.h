// What products with plain and with quantized panels share.
#pragma once

#include "tile.h"

namespace tailrace::TAILRACE_ISA {

constexpr int kPanel = 2 * kLanes;
constexpr int kTilePanels = kTileVectors / 2;
constexpr int kRowBlockBytes = 192 << 10;  // activations that stay in L2 while panels pass

// The first (0) or the second (1) vector of a panel's channels.
template <class T>
ALWAYS_INLINE Vec widen(const T* channels, int which) {
  return load(channels + which * kLanes);
}

ALWAYS_INLINE Vec widen(const Bfloat* channels, int which) {
  const Bits pairs = read<Bits>(channels);
  return Vec(which ? pairs & 0xffff0000 : pairs << 16);
}

ALWAYS_INLINE Vec gelu(Vec x) { return x * sigmoid(1.59576912f * fma(0.044715f * x, x * x, x)); }

// A tile's first row and panel, how far apart its panels are, and which of the tiles that share
// those panels it is.
struct Place {
  long row;
  int panel, apart, turn, turns;
};

// Bias and activation for `rows` rows of one panel. A row's two vectors are `stride` from the next's.
inline void finish_panel(const Linear& op, long row, int rows, int panel, const Vec* sums, int stride) {
  const Weight w = op.weight;
  const int column = panel * (w.activation == Activation::swiglu ? kLanes : kPanel);
  const int count = w.outputs - column;
  float* out = op.out + row * w.outputs + column;
  for (int r = 0; r < rows; ++r, sums += stride, out += w.outputs) {
    Vec first = sums[0], second = sums[1];
    if (w.bias) {
      first += load(w.bias + panel * kPanel);
      second += load(w.bias + panel * kPanel + kLanes);
    }
    if (op.add) {
      // A row of `add` is in the order of the unpacked matrix: for swiglu, all of gate, then up.
      const bool gated = w.activation == Activation::swiglu;
      const float* add = op.add + (row + r) * w.outputs * (gated ? 2 : 1) + column;
      first += load_first(add, count);
      if (gated) second += load_first(add + w.outputs, count);
      else if (count > kLanes) second += load_first(add + kLanes, count - kLanes);
    }
    if (w.activation == Activation::swiglu) {
      store_first(out, first * sigmoid(first) * second, count);
      continue;
    }
    if (w.activation == Activation::gelu) first = gelu(first), second = gelu(second);
    store_first(out, first, count);
    if (count > kLanes) store_first(out + kLanes, second, count - kLanes);
  }
}

template <int Rows, int Vectors>
ALWAYS_INLINE void finish_tile(const Linear& op, const Place& place, const Vec (&sums)[Rows][Vectors]) {
  for (int p = 0; p < Vectors / 2; ++p)
    finish_panel(op, place.row, Rows, place.panel + p * place.apart, &sums[0][2 * p], Vectors);
}

// Asks for the weights that come next, a run of `RunBytes` of each panel at a time. Tiles that share
// their panels also share the fetching of the next ones, so that memory works while all compute.
template <int Panels, int RunBytes>
struct Lookahead {
  static constexpr int kLines = ceil_div(RunBytes, kCacheLine);
  static constexpr int kDistance = 3072 / Panels;  // about what a core can have on its way

  Lookahead(const void* panels, long panel_bytes, const Place& place)
      : at(static_cast<const char*>(panels)),
        apart(place.apart * panel_bytes),
        step(ceil_div(RunBytes / kLines, place.turns)) {
    at += place.turns > 1 ? panel_bytes + place.turn * ceil_div(panel_bytes, place.turns) : kDistance;
  }

  ALWAYS_INLINE void operator()() {
    UNROLL for (int line = 0; line < kLines; ++line, at = opaque(at + step)) {
      UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(at + p * apart);
    }
  }

  ALWAYS_INLINE void skip(int bytes) { at += step * bytes * kLines / RunBytes; }

  const char* at;
  long apart, step;
};

// Calls tile.operator()<Rows, Panels>(place) until the output is covered. A tile's panels lie far
// apart and the next tile's follow them, so that each is part of one long stream from memory.
template <int MostRows, int MostPanels, class Tile>
void cover(Pool& pool, const Linear& op, int tokens, const Tile& tile) {
  const Weight& w = op.weight;
  const int panels = ceil_div(w.outputs, w.activation == Activation::swiglu ? kLanes : kPanel);
  const int groups = max(ceil_div(panels, MostPanels), min(panels, pool.threads()));
  const int tiles = ceil_div(tokens, MostRows);
  const int blocks = ceil_div(tiles, max(8, kRowBlockBytes / (w.inputs * 4 * MostRows)));
  // Tiles of even height: a last one of a single row would wait on its own additions.
  const int height = tokens / tiles, taller = tokens % tiles;
  pool.run(blocks * groups, [&](int piece) {
    const int block = piece / groups, panel = piece % groups;
    const int first = tiles * block / blocks, turns = tiles * (block + 1) / blocks - first;
    with_size<MostPanels>(ceil_div(panels - panel, groups), [&]<int Panels>() {
      for (int turn = 0, t = first; turn < turns; ++turn, ++t) {
        const int row = t * height + min(t, taller), rows = height + (t < taller);
        if (!any_wanted(op.wanted, row, rows)) continue;
        with_size<MostRows>(rows, [&]<int Rows>() {
          tile.template operator()<Rows, Panels>(Place{row, panel, groups, turn, turns});
        });
      }
    });
  });
}

// Few rows wait on memory, which is fastest when the hardware's prefetcher has several streams.
template <class Tile>
void for_each_tile(Pool& pool, const Linear& op, int tokens, const Tile& tile) {
  if (tokens == 1) return cover<1, 4>(pool, op, tokens, tile);
  if (tokens <= 3) return cover<3, 2>(pool, op, tokens, tile);
  cover<kTileRows, kTilePanels>(pool, op, tokens, tile);
}

}  // namespace tailrace::TAILRACE_ISA
