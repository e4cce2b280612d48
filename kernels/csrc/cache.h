// The paged KV cache: where a position's keys and values lie, and how they are written.
#pragma once

#include "norm.h"

namespace tailrace::TAILRACE_ISA {

// One request's keys and values for one KV head, addressed by position.
template <class T>
struct HeadCache {
  HeadCache(const Attention& op, int token, int kv_head)
      : half(long(op.block_size) * op.padded_dim),
        block_stride(2 * half * op.num_kv_heads),
        base(static_cast<T*>(op.cache) + 2 * half * kv_head),
        table(op.block_tables + long(op.rows[token]) * op.max_blocks),
        shift(__builtin_ctz(op.block_size)),
        mask(op.block_size - 1),
        dim(op.padded_dim) {}

  T* block(long position) const { return base + table[position >> shift] * block_stride; }
  T* key(long position) const { return block(position) + (position & mask); }
  T* value(long position) const { return block(position) + half + (position & mask) * dim; }

  long half;  // the elements of one head's keys in a block; its values follow them
  long block_stride;
  T* base;
  const int32_t* table;
  long shift, mask;  // split a position into its block and its slot
  long dim;
};

// A head of a token's row of `qkv`. The Q heads come first, then K, then V.
inline float* head_of(const Attention& op, long token, int head) {
  return op.qkv + (token * (op.num_heads + 2 * op.num_kv_heads) + head) * op.head_dim;
}

// Applies RoPE in place. Dim i is paired with dim half + i.
inline void rotate(float* head, const float* cos_sin, int half) {
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Vec a = load_first(head + i, count);
    const Vec b = load_first(head + half + i, count);
    const Vec cos = load_first(cos_sin + i, count);
    const Vec sin = load_first(cos_sin + half + i, count);
    store_first(head + i, a * cos - b * sin, count);
    store_first(head + half + i, b * cos + a * sin, count);
  }
}

// Normalizes and rotates one token's Q and K in place, and writes its K and V to the cache.
template <class T>
void rope_and_cache(const Attention& op, int token) {
  const long position = op.positions[token];
  const int dim = op.head_dim;
  for (int h = 0; h < op.num_heads + op.num_kv_heads; ++h) {
    float* head = head_of(op, token, h);
    const float* weight = h < op.num_heads ? op.q_norm : op.k_norm;
    if (weight) norm_row(head, weight, nullptr, head, dim, op.eps);
    if (op.rope) rotate(head, op.rope + position * dim, dim / 2);
  }
  for (int h = 0; h < op.num_kv_heads; ++h) {
    const HeadCache<T> cache(op, token, h);
    const float* k = head_of(op, token, op.num_heads + h);
    const float* v = head_of(op, token, op.num_heads + op.num_kv_heads + h);
    T* key = cache.key(position);
    T* value = cache.value(position);
    for (int d = 0; d < dim; d += kLanes) {
      T narrow[kLanes];
      store(narrow, load_first(k + d, dim - d));
      for (int i = 0; i < kLanes; ++i) key[(d + i) << cache.shift] = narrow[i];
      store(value + d, load_first(v + d, dim - d));
    }
  }
}

}  // namespace tailrace::TAILRACE_ISA
