// Sampling with temperature, min-p, top-k and top-p, without sorting.
//
// A token's weight is its probability divided by the largest one. Each filter raises a floor, and
// tokens whose weight is below the floor are left out of the draw.
#pragma once

#include "vec.h"

namespace tailrace::TAILRACE_ISA {

// SplitMix64's output function.
inline uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}
constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// The id of the highest logit, or the lowest such id in a tie. It finds the best stretch of ids
// with vectors, and then searches only that one.
inline int argmax(const float* logits, int vocab_size) {
  constexpr int kStretch = 16 * kLanes;
  float top = -kInfinity;
  int best = 0;
  for (int start = 0; start < vocab_size; start += kStretch) {
    Vec tops = splat(-kInfinity);
    for (int i = start; i < min(vocab_size, start + kStretch); i += kLanes)
      tops = max(tops, load_first(logits + i, vocab_size - i, -kInfinity));
    const float found = max_lanes(tops);
    if (found > top) {
      top = found;
      best = start;
    }
  }
  while (best < vocab_size - 1 && !(logits[best] >= top)) ++best;
  return best;
}

constexpr int kChains = 4;  // independent sums, to hide the latency of an addition

// Measures the weights at or above `floor`: their number if `Count`, else their sum.
template <bool Count>
float measure_above(const float* weights, int length, float floor) {
  Vec sums[kChains] = {};
  for (int i = 0; i < length; i += kChains * kLanes) {
    UNROLL for (int c = 0; c < kChains; ++c) {
      const Vec w = load(weights + i + c * kLanes);
      sums[c] += w >= floor ? (Count ? splat(1) : w) : Vec{};
    }
  }
  return sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
}

// The highest floor at which measure_above still reaches `target`. It bisects the bit patterns,
// which for positive floats have the same order as the values.
template <bool Count>
float raise_floor(const float* weights, int length, float floor, float target) {
  uint32_t low = read<uint32_t>(&floor);
  uint32_t high = 0x3f800000;  // 1.0, the largest weight
  while (low < high) {
    const uint32_t middle = (low + high + 1) / 2;
    if (measure_above<Count>(weights, length, read<float>(&middle)) >= target) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return read<float>(&low);
}

inline int sample_row(const Sample& op, long index) {
  const float* logits = op.logits + index * op.vocab_size;
  const int row = op.rows[index];
  int best = argmax(logits, op.vocab_size);
  if (op.temperature[row] == 0) return best;

  const int length = ceil_div(op.vocab_size, kChains * kLanes) * kChains * kLanes;
  float* weights = scratch(length);
  const float top = logits[best];
  const float inverse_temperature = 1 / op.temperature[row];
  for (int i = 0; i < length; i += kLanes) {
    const Vec v = i < op.vocab_size ? load_first(logits + i, op.vocab_size - i, -kInfinity)
                                    : splat(-kInfinity);
    store(weights + i, exp((v - top) * inverse_temperature));
  }
  float floor = op.min_p[row];
  if (op.top_k[row] > 0) floor = raise_floor<true>(weights, length, floor, op.top_k[row]);
  if (op.top_p[row] < 1) {
    const float target = op.top_p[row] * measure_above<false>(weights, length, floor);
    floor = raise_floor<false>(weights, length, floor, target);
  }

  // The token with the highest weight / -log(1 - u) is a draw in proportion to the weights, if each
  // u is uniform in (0, 1). Here u is a hash of the seed, the position and the token id.
  const uint64_t key = mix(mix(op.seed[row]) + kGolden * (op.positions[index] + 1));
  double best_score = 0;
  for (int id = 0; id < op.vocab_size; ++id) {
    if (weights[id] < floor) continue;
    const double u = (int64_t(mix(key + kGolden * (id + 1)) >> 12) + 0.5) * 0x1p-52;
    if (weights[id] <= best_score * u) continue;  // -log(1 - u) >= u, so this one cannot win
    const double score = weights[id] / -__builtin_log1p(-u);
    if (score > best_score) {
      best_score = score;
      best = id;
    }
  }
  return best;
}

inline void sample(Pool& pool, const Sample& op, int tokens) {
  pool.run(tokens, [&](int index) { op.out[index] = sample_row(op, index); });
}

}  // namespace tailrace::TAILRACE_ISA
