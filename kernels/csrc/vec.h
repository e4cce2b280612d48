// SIMD vectors. What differs between instruction sets is here, or in quantized/integers.h.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "ops.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace tailrace::TAILRACE_ISA {

// TAILRACE_WIDE lets a test run AVX-512's vector and tile sizes on any CPU.
#if defined(__AVX512F__) || defined(TAILRACE_WIDE)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

// Each has kLanes elements.
using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = uint16_t __attribute__((vector_size(kLanes * 2)));

struct Half {
  uint16_t bits;
};
struct Bfloat {
  uint16_t bits;
};

constexpr int kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f;

// std::min and std::max would not do: the linker could pick a copy that was compiled for another
// instruction set.
template <class T>
ALWAYS_INLINE T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
ALWAYS_INLINE T max(T a, T b) {
  return b > a ? b : a;
}
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <class T>
ALWAYS_INLINE T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }

ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Returns sums + a * b. A full tile needs all 16 of AVX2's registers, and the compiler's own code
// moves sums between registers and then spills them. So this uses inline assembly there.
ALWAYS_INLINE Vec add_product(Vec sums, Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
#else
  return fma(a, b, sums);
#endif
}

ALWAYS_INLINE Vec load(const float* p) { return read<Vec>(p); }

ALWAYS_INLINE Vec load(const Bfloat* p) {
  return Vec(__builtin_convertvector(read<Shorts>(p), Bits) << 16);
}

ALWAYS_INLINE Vec load(const Half* p) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(p));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(p));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read<float16x4_t>(p));
#else
  // Multiplying by 2^112 corrects the exponent's bias, and handles subnormals too.
  const Bits half = __builtin_convertvector(read<Shorts>(p), Bits);
  return Vec(Bits(Vec((half & 0x7fff) << 13) * 0x1p112f) | (half & 0x8000) << 16);
#endif
}

ALWAYS_INLINE void store(float* p, Vec v) { memcpy(p, &v, sizeof v); }

// Rounds to nearest even.
ALWAYS_INLINE void store(Bfloat* p, Vec v) {
  const Bits bits = Bits(v);
  const Shorts rounded = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Shorts);
  memcpy(p, &rounded, sizeof rounded);
}

// Rounds to nearest even, and saturates: an infinity in the cache would turn attention into NaN.
ALWAYS_INLINE void store(Half* p, Vec v) {
  v = max(min(v, splat(65504)), splat(-65504));
#if defined(__AVX512F__)
  const auto rounded = _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const auto rounded = _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  const auto rounded = vcvt_f16_f32(v);
#else
  const Bits bits = Bits(Vec(Bits(v) & 0x7fffffff) * 0x1p-112f);
  const Bits half = (bits + 0xfff + (bits >> 13 & 1)) >> 13 | (Bits(v) >> 16 & 0x8000);
  const auto rounded = __builtin_convertvector(half, Shorts);
#endif
  memcpy(p, &rounded, sizeof rounded);
}

// Loads up to `count` floats. The end of a row then goes through the same vector arithmetic as the
// rest, so a value's bits do not depend on its place in the row.
ALWAYS_INLINE Vec load_first(const float* p, int count, float fill = 0) {
  if (count >= kLanes) return load(p);
  Vec v = splat(fill);
  memcpy(&v, p, count * sizeof(float));
  return v;
}

ALWAYS_INLINE void store_first(float* p, Vec v, int count) {
  if (count >= kLanes) return store(p, v);
  memcpy(p, &v, count * sizeof(float));
}

ALWAYS_INLINE float sum_lanes(Vec v) {
  float sum = 0;
  UNROLL for (int i = 0; i < kLanes; ++i) sum += v[i];
  return sum;
}

// The largest lane. Each step compares every lane with the one at `Distance`.
template <int Distance = kLanes / 2>
ALWAYS_INLINE float max_lanes(Vec v) {
  const auto swapped = [&]<int... Lane>(std::integer_sequence<int, Lane...>) INLINE_LAMBDA {
    return Vec{v[Lane ^ Distance]...};
  };
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return max_lanes<Distance / 2>(max(v, swapped(std::make_integer_sequence<int, kLanes>())));
  }
}

// e^x, as 2^n * e^r with a small r. The result is exactly 0 below -80, so that a banned token has
// no weight and no subnormal number slows later products.
ALWAYS_INLINE Vec exp(Vec x) {
  const Vec clamped = min(max(x, splat(-80)), splat(80));
  const Vec rounder = splat(0x1.8p23f);  // adding it rounds a float to an integer
  const Vec shifted = fma(clamped, splat(kLog2E), rounder);
  const Vec n = shifted - rounder;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));
  Vec series = splat(1.f / 720);
  constexpr float kTaylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  UNROLL for (float term : kTaylor) series = fma(series, r, splat(term));
  return x < -80.f ? Vec{} : Vec(Bits(series) + (Bits(shifted) << 23));
}

// 2^x for x <= 0, in fewer steps than `exp`. It is exactly 1 at 0, and exactly 0 for x <= -127.
ALWAYS_INLINE Vec exp2_of_negative(Vec x) {
  const Vec clamped = max(x, splat(-127));
  const Vec rounder = splat(0x1.8p23f + 127);
  const Vec shifted = clamped + rounder;
  const Vec r = clamped - (shifted - rounder);
  Vec series = splat(0.00132647423f);
  constexpr float kMinimax[] = {0.00967151798f, 0.0555073376f, 0.24022242f, 0.693146978f, 1};
  UNROLL for (float term : kMinimax) series = fma(series, r, splat(term));
  return series * Vec(Bits(shifted) << 23);
}

ALWAYS_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

ALWAYS_INLINE Vec silu(Vec x) { return x * sigmoid(x); }

// cap * tanh(x / cap)
ALWAYS_INLINE Vec soft_cap(Vec x, float cap) { return 2 * cap * sigmoid(x * (2 / cap)) - cap; }

ALWAYS_INLINE float* row_of(const Strided& rows, long row) { return rows.data + row * rows.stride; }

// Calls body(token) for each token, for work that is too small to be a piece of its own.
template <class Body>
void for_each_token(Pool& pool, int tokens, const Body& body) {
  constexpr int kTokensPerPiece = 8;
  pool.run(ceil_div(tokens, kTokensPerPiece), [&](int piece) {
    for (long t = piece * kTokensPerPiece; t < min(tokens, (piece + 1) * kTokensPerPiece); ++t)
      body(t);
  });
}

// Calls body(T{}) with the element type that `dtype` names.
template <class Body>
ALWAYS_INLINE void with_type(Dtype dtype, const Body& body) {
  if (dtype == Dtype::float32) return body(float{});
  if (dtype == Dtype::float16) return body(Half{});
  body(Bfloat{});
}

}  // namespace tailrace::TAILRACE_ISA
