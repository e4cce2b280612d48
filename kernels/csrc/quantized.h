// Products with 8-bit and 4-bit weights, as integer dot products.
//
// Activations are rounded to 16-bit integers, with one scale for each token. That loses almost no
// precision, and a 16-bit multiply-add costs no more than an 8-bit one that is safe from
// saturation.
//
// A panel is a sequence of groups, each for kGroup inputs. A group begins with one vector of
// bfloat16 scales, one for each channel, interleaved as in a bfloat16 panel. Vectors of 16-bit
// words follow, with two words for each lane: one for an even input, and one for the odd input
// after it. From its low bits up, a word holds the weight of the panel's first vector and that of
// its second. With 4 bits it then holds the same two weights for the next pair of inputs.
#pragma once

#include "panel.h"

namespace tailrace::TAILRACE_ISA {

template <int WeightBits>
constexpr int kGroup = WeightBits == 8 ? 64 : 32;  // must equal GROUP in quantize.py

// Activations as 16-bit integers.
struct Rounded {
  float* scales;  // one for each token
  int16_t* values;
  long depth;  // the inputs, padded to whole groups
};

inline void round_row(const float* x, int inputs, const Rounded& to, long row) {
  Vec tops = {};
  for (int i = 0; i < inputs; i += kLanes)
    tops = max(tops, Vec(Bits(load_first(x + i, inputs - i)) & 0x7fffffff));
  const float top = max(max_lanes(tops), 1e-30f);
  const float factor = 32767 / top;
  to.scales[row] = top / 32767;
  for (int i = 0; i < to.depth; i += kLanes) {
    const Vec v = i < inputs ? load_first(x + i, inputs - i) : Vec{};
    // After adding 1.5 * 2^23, a float's low bits hold the nearest integer.
    const Shorts nearest = __builtin_convertvector(Bits(v * factor + 0x1.8p23f), Shorts);
    memcpy(to.values + row * to.depth + i, &nearest, sizeof nearest);
  }
}

// Extracts the signed field number `index` from each word.
template <int WeightBits>
ALWAYS_INLINE Words field(Words words, int index) {
  return words << (16 - WeightBits * (index + 1)) >> (16 - WeightBits);
}

template <int WeightBits, int Rows, int Panels>
void quantized_tile(const Linear& op, const Rounded& x, const Place& place) {
  constexpr int kPairs = 8 / WeightBits;  // the pairs of inputs in a vector of words
  constexpr int kWords = kGroup<WeightBits> / 2 / kPairs;  // the vectors of words in a group
  constexpr int kVectors = 2 * Panels;
  const long depth = x.depth;
  const long panel_size = depth / kGroup<WeightBits> * (1 + kWords);
  const long stride = place.panel_stride * panel_size;
  const Words* weights = static_cast<const Words*>(op.weight.panels) + place.panel * panel_size;
  const int16_t* values = x.values + place.row * depth;
  WeightPrefetcher<Panels, kRun * sizeof(Words)> prefetch(weights, panel_size * sizeof(Words),
                                                          place);
  Vec sums[Rows][kVectors] = {};
  for (const int16_t* end = values + depth; values < end;) {
    const Words* scales = weights++;
    prefetch.skip(sizeof(Words));
    Ints dots[Rows][kVectors] = {};
    NO_UNROLL for (int word = 0; word < kWords;
                   word += kRun, weights += kRun, values += 2 * kPairs * kRun) {
      prefetch();
      const int16_t* rows[Rows];
      const Words* runs[Panels];
      UNROLL for (int r = 0; r < Rows; ++r) rows[r] = opaque(values + r * depth);
      UNROLL for (int p = 0; p < Panels; ++p) runs[p] = opaque(weights + p * stride);
      UNROLL for (int pair = 0; pair < kPairs * kRun; ++pair)
        add_outer_product(
            dots,
            [&](int r) INLINE_LAMBDA { return Words(read<int32_t>(rows[r] + 2 * pair) + Ints{}); },
            [&](int c) INLINE_LAMBDA {
              return field<WeightBits>(runs[c / 2][pair / kPairs], pair % kPairs * 2 + c % 2);
            });
    }
    for_each_sum<Rows, kVectors>([&](int r, int c) INLINE_LAMBDA {
      const Vec scale = widen(reinterpret_cast<const Bfloat*>(scales + c / 2 * stride), c % 2);
      sums[r][c] = fma(__builtin_convertvector(dots[r][c], Vec), scale, sums[r][c]);
    });
  }
  for_each_sum<Rows, kVectors>(
      [&](int r, int c) INLINE_LAMBDA { sums[r][c] *= x.scales[place.row + r]; });
  finish_tile(op, place, sums);
}

template <int WeightBits>
void quantized_linear(Pool& pool, const Linear& op, int tokens) {
  const int inputs = op.weight.inputs;
  const long depth = ceil_div(inputs, kGroup<WeightBits>) * kGroup<WeightBits>;
  float* memory = scratch(tokens * (depth / 2 + 1));
  const Rounded x = {memory + tokens * depth / 2, reinterpret_cast<int16_t*>(memory), depth};
  for_each_token(pool, tokens, [&](long t) { round_row(op.x + t * inputs, inputs, x, t); });
  for_each_tile(pool, op, tokens, [&]<int Rows, int Panels>(const Place& place) {
    quantized_tile<WeightBits, Rows, Panels>(op, x, place);
  });
}

}  // namespace tailrace::TAILRACE_ISA
