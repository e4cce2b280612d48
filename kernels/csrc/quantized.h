// Products with 8-bit and 4-bit weights, as integer dot products.
//
// Activations are rounded to 16 bits with one scale for each token. A 16-bit multiply-add costs no
// more than an 8-bit one that cannot saturate, and it loses next to nothing.
//
// A panel is a run of groups. A group is one vector of bfloat16 scales, interleaved, and then
// vectors of 16-bit words. Two neighbouring words are two neighbouring inputs of one lane, and a
// word's fields go through the panel's two vectors for one pair of inputs, then for the next.
#pragma once

#include "panel.h"

namespace tailrace::TAILRACE_ISA {

template <int Width>
constexpr int kGroup = Width == 8 ? 64 : 32;  // as in quantize.py

struct Rounded {
  float* scales;
  int16_t* values;
  long depth;  // the inputs, padded to whole groups
};

inline void round_row(const float* x, int inputs, const Rounded& to, long row) {
  Vec tops = {};
  for (int i = 0; i < inputs; i += kLanes)
    tops = max(tops, Vec(Bits(load_first(x + i, inputs - i)) & 0x7fffffff));
  const float top = max(max_lanes(tops), 1e-30f), factor = 32767 / top;
  to.scales[row] = top / 32767;
  for (int i = 0; i < to.depth; i += kLanes) {
    const Vec v = i < inputs ? load_first(x + i, inputs - i) : Vec{};
    // The sum's low bits are the nearest integer.
    const Shorts nearest = __builtin_convertvector(Bits(v * factor + 0x1.8p23f), Shorts);
    memcpy(to.values + row * to.depth + i, &nearest, sizeof nearest);
  }
}

template <int Width>
ALWAYS_INLINE Words field(Words words, int index) {
  return words << (16 - Width * (index + 1)) >> (16 - Width);
}

template <int Width, int Rows, int Panels>
void quantized_tile(const Linear& op, const Rounded& x, const Place& place) {
  const long row = place.row, panel = place.panel;
  constexpr int kPairs = 8 / Width, kWords = kGroup<Width> / 2 / kPairs;
  const long depth = x.depth, stride = depth / kGroup<Width> * (1 + kWords);
  const Words* at = static_cast<const Words*>(op.weight.panels) + panel * stride;
  const int16_t* values = x.values + row * depth;
  Lookahead look_ahead(at, Panels * stride * sizeof(Words), stride, place);
  Vec sums[Rows][2 * Panels] = {};
  for (const int16_t* end = values + depth; values < end;) {
    const Words* scales = at++;
    look_ahead.at += look_ahead.step;
    Ints dots[Rows][2 * Panels] = {};
    _Pragma("GCC unroll 1") for (int word = 0; word < kWords; ++word, ++at) {
      if constexpr (Rows > kFewRows) look_ahead();
      UNROLL for (int pair = 0; pair < kPairs; ++pair, values += 2) {
        Words b[2 * Panels];
        UNROLL for (int c = 0; c < 2 * Panels; ++c)
          b[c] = field<Width>(at[c / 2 * stride], 2 * pair + c % 2);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Words a = Words(read<int32_t>(values + r * depth) + Ints{});
          UNROLL for (int c = 0; c < 2 * Panels; ++c) dots[r][c] = dot_pairs(a, b[c], dots[r][c]);
        }
      }
    }
    UNROLL for (int p = 0; p < Panels; ++p) {
      Vec scale[2];
      widen(reinterpret_cast<const Bfloat*>(scales + p * stride), scale);
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int c = 2 * p; c < 2 * p + 2; ++c)
          sums[r][c] = fma(__builtin_convertvector(dots[r][c], Vec), scale[c % 2], sums[r][c]);
      }
    }
  }
  _Pragma("GCC unroll 1") for (int i = 0; i < Rows * Panels; ++i) {
    const int r = i / Panels, p = i % Panels;
    const float scale = x.scales[row + r];
    finish_panel(op, row + r, panel + p, sums[r][2 * p] * scale, sums[r][2 * p + 1] * scale);
  }
}

template <int Width>
void quantized_linear(Pool& pool, const Linear& op, int tokens) {
  constexpr int kRowsPerPiece = 8;
  const int inputs = op.weight.inputs;
  const long depth = ceil_div(inputs, kGroup<Width>) * kGroup<Width>;
  float* memory = scratch(tokens * (depth / 2 + 1));
  const Rounded x = {memory + tokens * depth / 2, reinterpret_cast<int16_t*>(memory), depth};
  pool.run(ceil_div(tokens, kRowsPerPiece), [&](int piece) {
    for (long t = piece * kRowsPerPiece; t < min(tokens, (piece + 1) * kRowsPerPiece); ++t)
      round_row(op.x + t * inputs, inputs, x, t);
  });
  for_each_tile(pool, op.weight, tokens, [&]<int Rows, int Panels>(const Place& place) {
    quantized_tile<Width, Rows, Panels>(op, x, place);
  });
}

}  // namespace tailrace::TAILRACE_ISA
