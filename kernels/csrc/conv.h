// A short causal convolution over each channel alone.
#pragma once

#include "sequences.h"

namespace tailrace::TAILRACE_ISA {

// Computes the channels [begin, end) for one request, and stores its last inputs as its state.
inline void conv_channels(const Conv op, const Sequence sequence, int begin, int end) {
  const int past = op.kernel_size - 1;
  float* state = row_of(op.states, sequence.row);
  // Returns null for an input before the request's first token, which is zero.
  const auto input = [&](long token) -> const float* {
    if (token >= sequence.from) return row_of(op.x, token);
    return sequence.has_state ? state + (token - sequence.from + past) * op.channels : nullptr;
  };

  for (long t = sequence.from; t < sequence.to; ++t)
    for (int c = begin; c < end; c += kLanes) {
      const int count = end - c;
      Vec sum = op.bias ? load_first(op.bias + c, count) : Vec{};
      for (long tap = 0; tap <= past; ++tap) {
        const float* x = input(t - past + tap);
        const Vec weight = load_first(op.weight + tap * op.channels + c, count);
        sum = fma(weight, x ? load_first(x + c, count) : Vec{}, sum);
      }
      store_first(op.out + t * op.channels + c, op.has_silu ? silu(sum) : sum, count);
    }

  if (sequence.tentative == sequence.from) return;
  const long bytes = (end - begin) * sizeof(float);
  // An old input only moves to an earlier place, so this order overwrites none that is needed.
  for (long place = 0; place < past; ++place) {
    const float* x = input(sequence.tentative - past + place);
    float* target = state + place * op.channels + begin;
    if (x) {
      memcpy(target, x + begin, bytes);
    } else {
      memset(target, 0, bytes);
    }
  }
}

inline void conv(Pool& pool, const Conv& op, int tokens) {
  constexpr int kChannelsPerPiece = 1024;
  auto* sequences =
      reinterpret_cast<Sequence*>(scratch(tokens * kFloatsPerSequence, Use::whole_op));
  const int count = find_sequences(op.batch, tokens, sequences);
  pool.run(ceil_div(op.channels, kChannelsPerPiece) * count, [&](int piece) {
    const int begin = piece / count * kChannelsPerPiece;
    conv_channels(op, sequences[piece % count], begin, min(op.channels, begin + kChannelsPerPiece));
  });
}

}  // namespace tailrace::TAILRACE_ISA
