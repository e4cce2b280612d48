// The ways to multiply activations by a group of codes, and the activations that each takes.
//
// In each, a step multiplies four bytes of a token's activations by one vector of codes. Sums of
// integers are exact, so they depend on neither the tile's shape nor the CPU's instructions.
#pragma once

#include "../tile.h"
#include "integers.h"

namespace tailrace::TAILRACE_ISA {

// 8-bit activations, for codes from 0 to 2^CodeBits - 1.
template <int CodeBits>
struct ByteArithmetic {
  using Input = int8_t;
  using Lanes = Bytes;
  using Sums = ByteSums;
  static constexpr int kLimit = 127;
  // The steps that Sums can take with no overflow.
  static constexpr int kMaxSteps = sizeof(Sums{}[0]) == 2 ? 128 >> CodeBits : 32;

  static ALWAYS_INLINE Sums add(Sums sums, Bytes x, Bytes w) {
    return pinned(add_quads(sums, x, w));
  }
  static ALWAYS_INLINE Ints total(Ints sums) { return sums; }
  static ALWAYS_INLINE Ints total(Words sums) { return add_pairs(Ints{}, sums, Words{} + 1); }
};

// 16-bit activations, for signed 8-bit codes. They keep those codes' precision, and without VNNI
// they cost no more than 8-bit products that are safe from saturation.
struct WordArithmetic {
  using Input = int16_t;
  using Lanes = Words;
  using Sums = Ints;
  static constexpr int kLimit = 32767;
  static constexpr int kMaxSteps = 32;

  static ALWAYS_INLINE Ints add(Ints sums, Words x, Words w) {
    return pinned(add_pairs(sums, x, w));
  }
  static ALWAYS_INLINE Ints total(Ints sums) { return sums; }
};

// Activations as they are, for codes whose range is too wide for a 16-bit integer.
struct FloatArithmetic {
  using Input = float;
  using Lanes = Vec;
  using Sums = Vec;
  static constexpr int kLimit = 0;
  static constexpr int kMaxSteps = 32;

  static ALWAYS_INLINE Vec add(Vec sums, Vec x, Vec w) { return add_product(sums, x, w); }
  static ALWAYS_INLINE Vec total(Vec sums) { return sums; }
};

#if defined(TAILRACE_BFLOAT_PAIRS)
// Activations in bfloat16, which holds those codes too, and does two products in one instruction.
struct BfloatArithmetic {
  using Input = Bfloat;
  using Lanes = Bits;
  using Sums = Vec;
  static constexpr int kLimit = 0;
  static constexpr int kMaxSteps = 32;

  static ALWAYS_INLINE Vec add(Vec sums, Bits x, Bits w) { return add_bfloat_pairs(sums, x, w); }
  static ALWAYS_INLINE Vec total(Vec sums) { return sums; }
};
#endif

template <class Math>
constexpr int kInputsPerStep = 4 / sizeof(typename Math::Input);

// A group of one token's activations. Each is `scale` times its value.
template <class Math, int GroupSize>
struct InputGroup {
  typename Math::Input values[GroupSize];
  float scale;
  float sum;  // of the activations as they were rounded, which a weight's offset multiplies
};

template <class Math, int GroupSize>
ALWAYS_INLINE void round_group(const float* x, InputGroup<Math, GroupSize>& group) {
  if constexpr (Math::kLimit == 0) {
    Vec sums = {};
    for (int i = 0; i < GroupSize; i += kLanes) {
      store(group.values + i, load(x + i));
      sums += load(group.values + i);
    }
    group.scale = 1;
    group.sum = sum_lanes(sums);
  } else {
    Vec tops = {};
    for (int i = 0; i < GroupSize; i += kLanes)
      tops = max(tops, Vec(Bits(load(x + i)) & 0x7fffffff));
    const float top = max(max_lanes(tops), 1e-30f);
    const float factor = Math::kLimit / top;
    int sum = 0;
    for (int i = 0; i < GroupSize; ++i) {
      // After adding 1.5 * 2^23, a float's low bits hold the nearest integer.
      const float nearest = x[i] * factor + 0x1.8p23f;
      group.values[i] = typename Math::Input(read<int32_t>(&nearest));
      sum += group.values[i];
    }
    group.scale = top / Math::kLimit;
    group.sum = sum * group.scale;
  }
}

// Puts a token's activations in the order of the matrix's columns, scales them, and rounds them.
template <class Math, int GroupSize>
void round_token(const float* x, const Weight& w, InputGroup<Math, GroupSize>* groups) {
  const Quantization& q = *w.quantization;
  for (int first = 0; first < q.depth; first += GroupSize) {
    float inputs[GroupSize];
    if (q.input_order || first + GroupSize > w.inputs) {
      for (int i = 0; i < GroupSize; ++i) {
        const int input = q.input_order ? q.input_order[first + i] : first + i;
        inputs[i] = input >= 0 && input < w.inputs ? x[input] : 0;
      }
    } else {
      memcpy(inputs, x + first, sizeof inputs);
    }
    if (q.input_scales)
      for (int i = 0; i < GroupSize; ++i) inputs[i] *= q.input_scales[first + i];
    round_group(inputs, *groups++);
  }
}

// The scale and the offset of a group, for each channel of a panel. A weight is its code times
// `scale`, less `offset`.
struct GroupScales {
  Vec scale[2];
  Vec offset[2];
};

// Adds one group's products to a panel's sums. codes(step, vector) returns a vector of codes.
template <class Math, int GroupSize, int Rows, class Codes>
ALWAYS_INLINE void add_group(Vec (&sums)[Rows][2], const InputGroup<Math, GroupSize>* x,
                             long row_stride, const Codes& codes, const GroupScales& scales) {
  using Lanes = typename Math::Lanes;
  constexpr int kSteps = GroupSize / kInputsPerStep<Math>;
  constexpr int kRunSteps = kSteps < Math::kMaxSteps ? kSteps : Math::kMaxSteps;
  const InputGroup<Math, GroupSize>* rows[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) rows[r] = opaque(x + r * row_stride);
  decltype(Math::total(typename Math::Sums{})) dots[Rows][2];
  UNROLL for (int first = 0; first < kSteps; first += kRunSteps) {
    typename Math::Sums run[Rows][2] = {};
    UNROLL for (int step = first; step < first + kRunSteps; ++step) {
      const Lanes held[] = {codes(step, 0), codes(step, 1)};
      UNROLL for (int r = 0; r < Rows; ++r) {
        const int32_t inputs = read<int32_t>(rows[r]->values + step * kInputsPerStep<Math>);
        const Lanes copies = Lanes(inputs + Ints{});
        UNROLL for (int c = 0; c < 2; ++c) run[r][c] = Math::add(run[r][c], copies, held[c]);
      }
    }
    for_each_sum<Rows, 2>([&](int r, int c) INLINE_LAMBDA {
      dots[r][c] = first ? dots[r][c] + Math::total(run[r][c]) : Math::total(run[r][c]);
    });
  }
  for_each_sum<Rows, 2>([&](int r, int c) INLINE_LAMBDA {
    const Vec dot = __builtin_convertvector(dots[r][c], Vec);
    const Vec sum = fma(dot, scales.scale[c] * rows[r]->scale, sums[r][c]);
    sums[r][c] = fma(-scales.offset[c], splat(rows[r]->sum), sum);
  });
}

}  // namespace tailrace::TAILRACE_ISA
