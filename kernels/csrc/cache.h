// The paged KV cache: where a position's keys and values lie, and how they are written.
#pragma once

#include "norm.h"

namespace tailrace::TAILRACE_ISA {

constexpr int kChunk = 64;  // attention reads this many positions at a time
constexpr int kRopeAxes = 3;

// One request's keys and values for one KV head, addressed by position.
template <class T>
struct HeadCache {
  HeadCache(const Attention& op, int token, int kv_head)
      : half(op.latent_dim ? 0 : long(op.block_size) * op.padded_dim),
        block_stride(op.block_stride),
        base(static_cast<T*>(op.cache) + 2 * half * kv_head),
        table(op.block_tables + long(op.rows[token]) * op.max_blocks),
        shift(__builtin_ctz(op.block_size)),
        mask(op.block_size - 1),
        dim(op.padded_dim) {}

  T* block(long position) const { return base + table[position >> shift] * block_stride; }
  T* value(long position) const { return block(position) + half + (position & mask) * dim; }

  // A key's dims are `key_stride` apart, and the next position's key begins one element later.
  T* key(long position) const {
    return latent_keys ? latent_keys + position % kChunk : block(position) + (position & mask);
  }
  long key_stride() const { return latent_keys ? kChunk : mask + 1; }

  // A latent cache is stored once, in the values' layout. This copies a chunk to `buffer` in the
  // keys' layout, which all the query heads then share.
  void transpose_chunk(int chunk, int last, T* buffer) {
    constexpr int kDimsAtOnce = 16;
    const int count = min(kChunk, last + 1 - chunk);
    for (int d = 0; d < dim; d += kDimsAtOnce)
      for (int slot = 0; slot < count; ++slot) {
        const T* entry = value(chunk + slot) + d;
        UNROLL for (int i = 0; i < kDimsAtOnce; ++i) buffer[(d + i) * kChunk + slot] = entry[i];
      }
    latent_keys = buffer;
  }

  long half;  // the elements of one head's keys in a block; its values follow them
  long block_stride;
  T* base;
  const int32_t* table;
  long shift, mask;  // split a position into its block and its slot
  long dim;
  T* latent_keys = nullptr;
};

inline int value_dim(const Attention& op) { return op.latent_dim ? op.latent_dim : op.head_dim; }

inline float* head_of(const Attention& op, const Strided& heads, long token, int head) {
  return row_of(heads, token) + head * op.head_dim;
}

// Returns a token's cosines and sines. With mRoPE they come from several rows of the table, and are
// gathered in `buffer`.
inline const float* rope_row(const Attention& op, int token, float* buffer) {
  const int angles = op.num_angles;
  const long position = op.positions[token];
  if (!op.rope_axes) return op.rope + position * 2 * angles;
  const int32_t* offsets = op.rope_offsets + token * kRopeAxes;
  for (int i = 0; i < angles; ++i) {
    const float* row = op.rope + (position + offsets[op.rope_axes[i]]) * 2 * angles;
    buffer[i] = row[i];
    buffer[angles + i] = row[angles + i];
  }
  return buffer;
}

// Applies RoPE in place. After any latent dims, dim i is paired with dim rope_dim / 2 + i.
inline void rotate(const Attention& op, float* head, const float* cos_sin) {
  float* first = head + op.latent_dim;
  float* second = first + op.rope_dim / 2;
  for (int i = 0; i < op.num_angles; i += kLanes) {
    const int count = op.num_angles - i;
    const Vec a = load_first(first + i, count);
    const Vec b = load_first(second + i, count);
    const Vec cos = load_first(cos_sin + i, count);
    const Vec sin = load_first(cos_sin + op.num_angles + i, count);
    store_first(first + i, a * cos - b * sin, count);
    store_first(second + i, b * cos + a * sin, count);
  }
}

template <class T>
void write_key(const HeadCache<T>& cache, long position, const float* k, int dim) {
  T* key = cache.key(position);
  for (int d = 0; d < dim; d += kLanes) {
    T narrow[kLanes];
    store(narrow, load_first(k + d, dim - d));
    for (int i = 0; i < kLanes; ++i) key[(d + i) << cache.shift] = narrow[i];
  }
}

template <class T>
void write_value(const HeadCache<T>& cache, long position, const float* v, int dim) {
  T* value = cache.value(position);
  for (int d = 0; d < dim; d += kLanes) store(value + d, load_first(v + d, dim - d));
}

// Normalizes and rotates one token's Q in place, and writes its K and V to the cache.
template <class T>
void rope_and_cache(const Attention& op, int token) {
  const long position = op.positions[token];
  const int dim = op.head_dim;
  // K and V may be one tensor, so they are changed only in a copy.
  float* copy = scratch(dim + 2 * op.num_angles);
  const float* cos_sin = rope_row(op, token, copy + dim);
  for (int h = 0; h < op.num_heads; ++h) {
    float* q = head_of(op, op.q, token, h);
    if (op.q_norm) norm_row(q, op.q_norm, nullptr, q, dim, op.eps);
    if (op.rope) rotate(op, q, cos_sin);
  }
  if (!op.k.data) return;
  for (int h = 0; h < op.num_kv_heads; ++h) {
    const HeadCache<T> cache(op, token, h);
    memcpy(copy, head_of(op, op.k, token, h), dim * sizeof(float));
    if (op.k_norm) norm_row(copy, op.k_norm, nullptr, copy, value_dim(op), op.eps);
    if (op.rope) rotate(op, copy, cos_sin);
    if (op.latent_dim) {
      write_value(cache, position, copy, dim);
      continue;
    }
    write_key(cache, position, copy, dim);
    const float* v = head_of(op, op.v, token, h);
    if (op.v_norm) norm_row(v, op.v_norm, nullptr, copy, dim, op.eps);
    write_value(cache, position, op.v_norm ? copy : v, dim);
  }
}

}  // namespace tailrace::TAILRACE_ISA
