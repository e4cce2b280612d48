// The layout of a quantized panel, and how its codes and scales are read.
//
// A panel is a sequence of blocks. A block has a header, and then the codes of its groups, of which
// the last block may have fewer. Each row of the header has a value for each channel of the panel:
//
//   - the scales, laid out as one input of a plain panel is;
//   - the zeros or the mins, if there are any, likewise;
//   - for each group a row of multipliers, if there are any, and with mins one of min multipliers.
//
// Each struct below reads one kind of codes. read(group, step, vector) returns the codes of one
// step of its Math for one of the panel's two vectors. A code means (what is read - kZero) * kUnit.
#pragma once

#include "../panel.h"
#include "arithmetic.h"

namespace tailrace::TAILRACE_ISA {

ALWAYS_INLINE Bytes read_vector(const char* group, int index) {
  return read<Bytes>(group + index * sizeof(Bytes));
}

ALWAYS_INLINE Bytes nibbles(Bytes bytes, int which) { return shifted(bytes, 4 * which) & 15; }

struct PlainCodes {
  static constexpr float kZero = 0;
  static constexpr float kUnit = 1;
};

// A group has a vector for each step, whose low nibbles belong to the panel's first vector and
// whose high nibbles to its second. The bits above the fourth follow in vectors of their own, in
// the order of (step, vector), from the low bits of each byte up.
template <int CodeBits, int GroupSize>
struct SmallIntegers : PlainCodes {
  using Math = ByteArithmetic<CodeBits>;
  static constexpr int kBits = CodeBits;

  static ALWAYS_INLINE Bytes read(const char* group, int step, int vector) {
    const Bytes low = nibbles(read_vector(group, step), vector);
    if constexpr (CodeBits == 4) return low;
    constexpr int kHighBits = CodeBits - 4;
    constexpr uint8_t kHighMask = (1 << CodeBits) - 16;
    const int bit = (2 * step + vector) * kHighBits;
    return low | (shifted(read_vector(group, GroupSize / 4 + bit / 8), bit % 8 - 4) & kHighMask);
  }
};

// These are laid out as 4-bit integers are.
struct Fp4 {
  using Math = ByteArithmetic<5>;
  static constexpr int kBits = 4;
  static constexpr float kZero = 12;
  static constexpr float kUnit = 0.5f;
  static constexpr int8_t kTable[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  static ALWAYS_INLINE Bytes read(const char* group, int step, int vector) {
    return look_up(kTable, nibbles(read_vector(group, step), vector));
  }
};

// A group has a vector of words for each step. A word's low byte belongs to the panel's first
// vector, and its high byte to the second.
struct Int8 : PlainCodes {
  using Math = WordArithmetic;
  static constexpr int kBits = 8;

  static ALWAYS_INLINE Words pick(Bytes bytes, int vector) {
    return (vector ? Words(bytes) : Words(bytes) << 8) >> 8;
  }
  static ALWAYS_INLINE Words read(const char* group, int step, int vector) {
    return pick(read_vector(group, step), vector);
  }
};

// As Int8, with an even step in the low nibbles of a vector, and the next one in the high nibbles.
struct Iq4 : PlainCodes {
  using Math = WordArithmetic;
  static constexpr int kBits = 4;
  static constexpr int8_t kTable[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

  static ALWAYS_INLINE Words read(const char* group, int step, int vector) {
    return Int8::pick(look_up(kTable, nibbles(read_vector(group, step / 2), step % 2)), vector);
  }
};

// A group is [input][channel].
struct Fp8 : PlainCodes {
  static constexpr int kBits = 8;
  static constexpr float kUnit = 256;

  static ALWAYS_INLINE Vec read_input(const char* group, int input, int vector) {
    return load_fp8_over_256(group + input * kPanel + vector * kLanes);
  }

#if defined(TAILRACE_BFLOAT_PAIRS)
  using Math = BfloatArithmetic;

  static ALWAYS_INLINE Bits read(const char* group, int step, int vector) {
    const Bits even = Bits(read_input(group, 2 * step, vector));
    return even >> 16 | Bits(read_input(group, 2 * step + 1, vector));
  }
#else
  using Math = FloatArithmetic;

  static ALWAYS_INLINE Vec read(const char* group, int step, int vector) {
    return read_input(group, step, vector);
  }
#endif
};

// Walks through a panel's groups.
template <class Codes, int GroupSize>
class PanelReader {
 public:
  static constexpr int kGroupBytes = GroupSize * kPanel * Codes::kBits / 8;

  PanelReader() = default;
  PanelReader(const Weight& w, long panel)
      : next_(static_cast<const char*>(w.panels) + panel * w.quantization->panel_bytes) {}

  // Returns the next group's codes, and sets its scales.
  ALWAYS_INLINE const char* next(const Quantization& q, Dtype dtype, GroupScales& scales) {
    if (groups_left_ == 0) read_header(q, dtype);
    --groups_left_;
    UNROLL for (int c = 0; c < 2; ++c) {
      Vec scale = scales_[c];
      if (q.multipliers == Multipliers::int8) scale *= load_int8(multipliers_ + c * kLanes);
      if (q.multipliers == Multipliers::fp8) scale *= load_fp8_over_256(multipliers_ + c * kLanes);
      scales.scale[c] = scale;
      if (q.offsets != Offsets::mins) {
        scales.offset[c] = offsets_[c] * scale;
      } else if (q.multipliers == Multipliers::none) {
        scales.offset[c] = offsets_[c];
      } else {
        scales.offset[c] = offsets_[c] * load_int8(multipliers_ + kPanel + c * kLanes);
      }
    }
    multipliers_ += multiplier_bytes(q);
    next_ += kGroupBytes;
    return next_ - kGroupBytes;
  }

 private:
  static ALWAYS_INLINE int multiplier_bytes(const Quantization& q) {
    return q.offsets == Offsets::mins ? 2 * kPanel : kPanel;
  }

  ALWAYS_INLINE void read_row(Dtype dtype, Vec (&row)[2]) {
    with_type(dtype, [&]<class T>(T) INLINE_LAMBDA {
      UNROLL for (int c = 0; c < 2; ++c) row[c] = widen(reinterpret_cast<const T*>(next_), c);
      next_ += kPanel * sizeof(T);
    });
  }

  ALWAYS_INLINE void read_header(const Quantization& q, Dtype dtype) {
    read_row(dtype, scales_);
    if (Codes::kUnit != 1 || q.multipliers == Multipliers::fp8) {
      const float unit = q.multipliers == Multipliers::fp8 ? 256 * Codes::kUnit : Codes::kUnit;
      UNROLL for (int c = 0; c < 2; ++c) scales_[c] *= unit;
    }
    if (q.offsets == Offsets::none) {
      UNROLL for (int c = 0; c < 2; ++c) offsets_[c] = splat(q.zero + Codes::kZero);
    } else {
      read_row(dtype, offsets_);
    }
    groups_left_ = unsigned(q.block_size) / GroupSize;
    multipliers_ = next_;
    if (q.multipliers != Multipliers::none) next_ += groups_left_ * multiplier_bytes(q);
  }

  Vec scales_[2] = {};
  Vec offsets_[2] = {};
  const char* next_;
  const char* multipliers_ = nullptr;
  int groups_left_ = 0;
};

// A group with nothing left to decode.
template <class Math, int GroupSize>
struct UnpackedGroup {
  GroupScales scales;
  typename Math::Lanes codes[GroupSize / kInputsPerStep<Math>][2];
};

// Returns the panel's groups, in the calling thread's own buffer.
template <class Codes, int GroupSize>
const auto* unpack_panel(const Weight& w, long panel) {
  using Group = UnpackedGroup<typename Codes::Math, GroupSize>;
  const Quantization q = *w.quantization;
  const long count = q.depth / GroupSize;
  Group* groups = reinterpret_cast<Group*>(scratch(count * sizeof(Group) / 4, Use::unpacked_panel));
  PanelReader<Codes, GroupSize> reader(w, panel);
  for (Group* group = groups; group < groups + count; ++group) {
    const char* codes = reader.next(q, w.dtype, group->scales);
    UNROLL for (int step = 0; step < GroupSize / kInputsPerStep<typename Codes::Math>; ++step) {
      UNROLL for (int c = 0; c < 2; ++c) group->codes[step][c] = Codes::read(codes, step, c);
    }
  }
  return groups;
}

// Calls body.operator()<Codes, GroupSize>(). The cases are GROUP_SIZES of quantized_weight.py.
template <class Body>
void with_codes(const Quantization& q, const Body& body) {
  switch (q.kind) {
    case Kind::int4:
      if (q.group_size == 16) return body.template operator()<SmallIntegers<4, 16>, 16>();
      return body.template operator()<SmallIntegers<4, 32>, 32>();
    case Kind::int5:
      return body.template operator()<SmallIntegers<5, 32>, 32>();
    case Kind::int6:
      return body.template operator()<SmallIntegers<6, 16>, 16>();
    case Kind::int8:
      return body.template operator()<Int8, 32>();
    case Kind::fp4:
      if (q.group_size == 16) return body.template operator()<Fp4, 16>();
      return body.template operator()<Fp4, 32>();
    case Kind::iq4:
      return body.template operator()<Iq4, 32>();
    case Kind::fp8:
      return body.template operator()<Fp8, 32>();
  }
}

}  // namespace tailrace::TAILRACE_ISA
