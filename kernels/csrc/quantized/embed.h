// Lookup in a quantized embedding table.
#pragma once

#include "codes.h"

namespace tailrace::TAILRACE_ISA {

template <class Lanes>
float code_at(Lanes codes, int index) {
  return codes[index];
}

// These are pairs of bfloat16 values.
inline float code_at(Bits codes, int index) {
  return Vec(codes >> index % 2 * 16 << 16)[index / 2];
}

template <class Codes, int GroupSize>
void read_row(const Weight& w, int row, float* out) {
  constexpr int kInputs = kInputsPerStep<typename Codes::Math>;
  const Quantization& q = *w.quantization;
  const auto* groups = unpack_panel<Codes, GroupSize>(w, row / kPanel);
  const int vector = row % kPanel / kLanes;
  const int lane = row % kLanes;
  for (int column = 0; column < q.depth; ++column) {
    const int input = q.input_order ? q.input_order[column] : column;
    if (input < 0 || input >= w.inputs) continue;
    const auto& group = groups[column / GroupSize];
    const int step = column % GroupSize / kInputs;
    const float code = code_at(group.codes[step][vector], lane * kInputs + column % kInputs);
    out[input] = code * group.scales.scale[vector][lane] - group.scales.offset[vector][lane];
    if (q.input_scales) out[input] *= q.input_scales[column];
  }
}

inline void quantized_embed(Pool& pool, const Embed& op, int tokens) {
  with_codes(*op.table.quantization, [&]<class Codes, int GroupSize>() {
    pool.run(tokens, [&](long token) {
      read_row<Codes, GroupSize>(op.table, op.ids[token], op.out + token * op.table.inputs);
    });
  });
}

}  // namespace tailrace::TAILRACE_ISA
