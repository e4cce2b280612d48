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
  constexpr int kPairs = 8 / Width, kWords = kGroup<Width> / 2 / kPairs, kVectors = 2 * Panels;
  const long depth = x.depth, size = depth / kGroup<Width> * (1 + kWords), apart = place.apart * size;
  const Words* at = static_cast<const Words*>(op.weight.panels) + place.panel * size;
  const int16_t* values = x.values + place.row * depth;
  Lookahead<Panels, kRun * sizeof(Words)> look_ahead(at, size * sizeof(Words), place);
  Vec sums[Rows][kVectors] = {};
  for (const int16_t* end = values + depth; values < end;) {
    const Words* scales = at++;
    look_ahead.skip(sizeof(Words));
    Ints dots[Rows][kVectors] = {};
    NO_UNROLL for (int word = 0; word < kWords; word += kRun, at += kRun, values += 2 * kPairs * kRun) {
      look_ahead();
      const int16_t* rows[Rows];
      const Words* runs[Panels];
      UNROLL for (int r = 0; r < Rows; ++r) rows[r] = opaque(values + r * depth);
      UNROLL for (int p = 0; p < Panels; ++p) runs[p] = opaque(at + p * apart);
      UNROLL for (int pair = 0; pair < kPairs * kRun; ++pair)
        add_outer_product(
            dots, [&](int r) INLINE_LAMBDA { return Words(read<int32_t>(rows[r] + 2 * pair) + Ints{}); },
            [&](int c) INLINE_LAMBDA {
              return field<Width>(runs[c / 2][pair / kPairs], pair % kPairs * 2 + c % 2);
            });
    }
    for_each_sum<Rows, kVectors>([&](int r, int c) INLINE_LAMBDA {
      const Vec scale = widen(reinterpret_cast<const Bfloat*>(scales + c / 2 * apart), c % 2);
      sums[r][c] = fma(__builtin_convertvector(dots[r][c], Vec), scale, sums[r][c]);
    });
  }
  for_each_sum<Rows, kVectors>([&](int r, int c) INLINE_LAMBDA { sums[r][c] *= x.scales[place.row + r]; });
  finish_tile(op, place, sums);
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
  for_each_tile(pool, op, tokens, [&]<int Rows, int Panels>(const Place& place) {
    quantized_tile<Width, Rows, Panels>(op, x, place);
  });
}

}  // namespace tailrace::TAILRACE_ISA
