// What products with plain and with quantized panels share.
#pragma once

#include "tile.h"

namespace tailrace::TAILRACE_ISA {

constexpr int kPanel = 2 * kLanes;
constexpr int kTilePanels = kTileVectors / 2;
constexpr int kPrefetchBytes = 512;
constexpr int kFewRows = 2;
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

// Bias and activation for one row of one panel.
ALWAYS_INLINE void finish_panel(const Linear& op, long row, int panel, Vec first, Vec second) {
  const Weight& w = op.weight;
  const auto put = [&](int column, Vec v) INLINE_LAMBDA {
    const int count = w.outputs - column;
    if (count > 0) store_first(op.out + row * w.outputs + column, v, count);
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

// Where a tile is, and which of the tiles that share its panels it is.
struct Place {
  long row;
  int panel, turn, turns;
};

// Asks for a tile's next weights in `steps` steps. Tiles that share their panels also share the
// fetching of the next ones, so that memory works while all of them compute.
struct Lookahead {
  Lookahead(const void* panels, long bytes, long steps, const Place& place)
      : step((bytes / steps + place.turns - 1) / place.turns),
        at(static_cast<const char*>(panels) +
           (place.turns > 1 ? bytes + place.turn * step * steps : kPrefetchBytes)) {}

  ALWAYS_INLINE void operator()() {
    __builtin_prefetch(at, 0, 2);
    at += step;
  }

  long step;
  const char* at;
};

// Calls tile.operator()<Rows, Panels>(place) until the output is covered.
template <int MostRows, int MostPanels, class Tile>
void cover(Pool& pool, const Weight& w, int tokens, const Tile& tile) {
  const int panels = ceil_div(w.outputs, w.activation == Activation::swiglu ? kLanes : kPanel);
  const int groups = ceil_div(panels, MostPanels), tiles = ceil_div(tokens, MostRows);
  const int blocks = ceil_div(tiles, max(8, kRowBlockBytes / (w.inputs * 4 * MostRows)));
  pool.run(blocks * groups, [&](int piece) {
    const int block = piece / groups, panel = piece % groups * MostPanels;
    const int first = tiles * block / blocks, turns = tiles * (block + 1) / blocks - first;
    for (int turn = 0; turn < turns; ++turn) {
      // Tiles of even height: a last one of a single row would wait on its own additions.
      const long t = first + turn, row = tokens * t / tiles, end = tokens * (t + 1) / tiles;
      with_size<MostRows>(end - row, [&]<int Rows>() {
        with_size<MostPanels>(panels - panel, [&]<int Panels>() {
          tile.template operator()<Rows, Panels>(Place{row, panel, turn, turns});
        });
      });
    }
  });
}

// Few rows wait on memory, which is fastest when the hardware's prefetcher has several streams.
template <class Tile>
void for_each_tile(Pool& pool, const Weight& w, int tokens, const Tile& tile) {
  if (tokens <= kFewRows) return cover<kFewRows, 2>(pool, w, tokens, tile);
  cover<kTileRows, kTilePanels>(pool, w, tokens, tile);
}

}  // namespace tailrace::TAILRACE_ISA
