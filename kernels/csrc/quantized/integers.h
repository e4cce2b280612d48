// SIMD vectors of small numbers, and each instruction set's dot products of them.
#pragma once

#include "../vec.h"

namespace tailrace::TAILRACE_ISA {

// Each is as wide as a Vec.
using Bytes = uint8_t __attribute__((vector_size(kLanes * 4)));
using Words = int16_t __attribute__((vector_size(kLanes * 4)));
// It has kLanes elements.
using Chars = int8_t __attribute__((vector_size(kLanes)));

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
using ByteSums = Ints;
#else
using ByteSums = Words;  // two for each lane, which overflow soon
#endif

// Keeps the compiler from reordering a tile's additions, which would make it spill their sums.
template <class T>
ALWAYS_INLINE T pinned(T sums) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(sums));
#endif
  return sums;
}

// Lane i of the result is sums[i] + a[2i] * b[2i] + a[2i + 1] * b[2i + 1].
ALWAYS_INLINE Ints add_pairs(Ints sums, Words a, Words b) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(__AVX512F__)
  return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#elif defined(__AVX2__)
  return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__aarch64__)
  return sums + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  const Ints x = Ints(a);
  const Ints y = Ints(b);
  return sums + (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16);
#endif
}

// Adds each lane's four products. The bytes of `x` are signed, and those of `w` are 0 to 127.
ALWAYS_INLINE ByteSums add_quads(ByteSums sums, Bytes x, Bytes w) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(w), __m512i(x)));
#elif defined(__AVX512F__)
  return sums + Words(_mm512_maddubs_epi16(__m512i(w), __m512i(x)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(w), __m256i(x)));
#elif defined(__AVX2__)
  return sums + Words(_mm256_maddubs_epi16(__m256i(w), __m256i(x)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, int8x16_t(x), int8x16_t(w));
#elif defined(__aarch64__)
  const int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(x)), vget_low_s8(int8x16_t(w)));
  return sums + vpaddq_s16(low, vmull_high_s8(int8x16_t(x), int8x16_t(w)));
#else
  return sums + (Words(x) << 8 >> 8) * (Words(w) & 255) + (Words(x) >> 8) * (Words(w) >> 8);
#endif
}

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define TAILRACE_BFLOAT_PAIRS
// As add_pairs, for two bfloat16 values in each lane.
ALWAYS_INLINE Vec add_bfloat_pairs(Vec sums, Bits a, Bits b) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
#else
  return vbfdotq_f32(sums, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
#endif
}
#endif

// Shifts right, or left if `count` is negative. Bits cross between bytes, so a mask must follow.
ALWAYS_INLINE Bytes shifted(Bytes bytes, int count) {
  return Bytes(count < 0 ? Bits(bytes) << -count : Bits(bytes) >> count);
}

// Byte i of the result is table[nibbles[i]].
ALWAYS_INLINE Bytes look_up(const int8_t (&table)[16], Bytes nibbles) {
#if defined(__AVX512F__)
  const __m512i copies = _mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(table));
  return Bytes(_mm512_shuffle_epi8(copies, __m512i(nibbles)));
#elif defined(__AVX2__)
  const __m256i copies = _mm256_broadcastsi128_si256(read<__m128i>(table));
  return Bytes(_mm256_shuffle_epi8(copies, __m256i(nibbles)));
#elif defined(__aarch64__)
  return Bytes(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(nibbles)));
#else
  Bytes found;
  NO_UNROLL for (int i = 0; i < 4 * kLanes; ++i) found[i] = table[nibbles[i]];
  return found;
#endif
}

// The compiler's own conversions of bytes take many steps on x86.
ALWAYS_INLINE Vec load_int8(const void* p) {
#if defined(__AVX512F__)
  const Ints ints = Ints(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(p)));
#elif defined(__AVX2__)
  const Ints ints = Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(p))));
#else
  const Ints ints = __builtin_convertvector(read<Chars>(p), Ints);
#endif
  return __builtin_convertvector(ints, Vec);
}

// Loads e4m3 numbers, divided by 256. Their bits, moved down by one, are those of such a float16.
ALWAYS_INLINE Vec load_fp8_over_256(const void* p) {
#if defined(__AVX512F__)
  const Shorts extended = Shorts(_mm256_cvtepi8_epi16(read<__m128i>(p)));
#elif defined(__AVX2__)
  const Shorts extended = Shorts(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(p))));
#else
  const Shorts extended = __builtin_convertvector(read<Chars>(p), Shorts);
#endif
  const Shorts halves = extended << 7 & 0xbfff;
  return load(reinterpret_cast<const Half*>(&halves));
}

}  // namespace tailrace::TAILRACE_ISA
