// Paged attention over a ragged batch. Prefill and decode are the same code.
#pragma once

#include "norm.h"
#include "tile.h"

namespace tailrace::TAILRACE_ISA {

// One request's keys and values for one KV head, addressed by position.
template <class T>
struct HeadCache {
  HeadCache(const Attention& op, int token, int kv_head)
      : half(long(op.block_size) * op.padded_dim),
        block_stride(2 * half * op.kv_heads),
        base(static_cast<T*>(op.cache) + 2 * half * kv_head),
        table(op.block_tables + long(op.rows[token]) * op.max_blocks),
        shift(__builtin_ctz(op.block_size)),
        mask(op.block_size - 1),
        dim(op.padded_dim) {}

  T* block(long position) const { return base + table[position >> shift] * block_stride; }
  T* key(long position) const { return block(position) + (position & mask); }
  T* value(long position) const { return block(position) + half + (position & mask) * dim; }

  long half, block_stride;
  T* base;
  const int32_t* table;
  long shift, mask, dim;
};

inline float* head_of(const Attention& op, long token, int head) {
  return op.qkv + (token * (op.heads + 2 * op.kv_heads) + head) * op.head_dim;
}

inline void rotate(float* head, const float* cos_sin, int half) {
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Vec a = load_first(head + i, count), b = load_first(head + half + i, count);
    const Vec cos = load_first(cos_sin + i, count), sin = load_first(cos_sin + half + i, count);
    store_first(head + i, a * cos - b * sin, count);
    store_first(head + half + i, b * cos + a * sin, count);
  }
}

// Norms and rotates one token's Q and K in place, and writes its K and V to the cache.
template <class T>
void rope_and_cache(const Attention& op, int token) {
  const long position = op.positions[token];
  const int dim = op.head_dim;
  for (int h = 0; h < op.heads + op.kv_heads; ++h) {
    float* head = head_of(op, token, h);
    if (const float* weight = h < op.heads ? op.q_norm : op.k_norm)
      norm_row(head, weight, nullptr, head, dim, op.eps);
    if (op.rope) rotate(head, op.rope + position * dim, dim / 2);
  }
  for (int h = 0; h < op.kv_heads; ++h) {
    const HeadCache<T> cache(op, token, h);
    const float* k = head_of(op, token, op.heads + h);
    const float* v = head_of(op, token, op.heads + op.kv_heads + h);
    T *key = cache.key(position), *value = cache.value(position);
    for (int d = 0; d < dim; d += kLanes) {
      T narrow[kLanes];
      store(narrow, load_first(k + d, dim - d));
      for (int i = 0; i < kLanes; ++i) key[(d + i) << cache.shift] = narrow[i];
      store(value + d, load_first(v + d, dim - d));
    }
  }
}

// Turns scores[first, last) into unnormalised probabilities, zeroes the rest, and returns the sum.
// Lanes align to absolute positions, so the sum is the same however far the buffer reaches.
inline float softmax(float* scores, int length, int first, int last) {
  for (int j = 0; j < first; ++j) scores[j] = -kInfinity;
  for (int j = last; j < length; ++j) scores[j] = -kInfinity;
  Vec tops = splat(-kInfinity), sums = {};
  for (int j = 0; j < length; j += kLanes) tops = max(tops, load(scores + j));
  const float top = max_lanes(tops);
  for (int j = 0; j < length; j += kLanes) {
    const Vec p = exp(load(scores + j) - top);
    store(scores + j, p);
    sums += p;
  }
  return sum_lanes(sums);
}

template <class T>
ALWAYS_INLINE void prefetch_blocks(const HeadCache<T>& cache, int from, int to) {
  for (long position = (from + cache.mask) & ~cache.mask; position < to; position += cache.mask + 1)
    for (long i = 0; i < 2 * cache.half; i += 64 / sizeof(T))
      __builtin_prefetch(cache.block(position) + i, 0, 2);
}

// Attends for `Rows` queries of one request and KV head. Query q is head q % group of token q / group.
template <class T, int Rows>
void attend_tile(const Attention& op, int kv_head, int query, bool cold) {
  // A decode has few rows, and needs a wider tile to keep enough sums in flight.
  constexpr int kVectors = Rows <= 3 ? 4 : kTileVectors, kSpan = kVectors * kLanes;
  const int group = op.heads / op.kv_heads, dim = op.head_dim;
  const auto token = [&](int r) { return (query + r) / group; };
  const auto head = [&](int r) { return kv_head * group + (query + r) % group; };
  const auto last = [&](int r) { return op.positions[token(r)] + 1; };
  const auto first = [&](int r) { return op.window ? max(0, last(r) - op.window) : 0; };
  const HeadCache<T> cache(op, token(0), kv_head);
  const int begin = first(0) / kLanes * kLanes, end = last(Rows - 1);
  const int length = ceil_div(end - begin, kLanes) * kLanes;

  float* scores = scratch(long(Rows) * (length + dim));
  float* queries = scores + long(Rows) * length;
  for (int r = 0; r < Rows; ++r) memcpy(queries + r * dim, head_of(op, token(r), head(r)), dim * 4);

  for (int j = 0; j < length; j += kSpan) {
    if (cold) prefetch_blocks(cache, begin + (j ? j + kSpan : 0), min(end, begin + j + 2 * kSpan));
    with_size<kVectors>((length - j) / kLanes, [&]<int Vectors>() {
      const T* keys[Vectors];
      UNROLL for (int c = 0; c < Vectors; ++c) keys[c] = cache.key(begin + j + c * kLanes);
      const auto load_keys = [&](long d, Vec* b) INLINE_LAMBDA {
        UNROLL for (int c = 0; c < Vectors; ++c) b[c] = load(keys[c] + d * (cache.mask + 1));
      };
      Vec sums[Rows][Vectors];
      multiply_tile(queries, dim, dim, load_keys, sums);
      UNROLL for (long r = 0; r < Rows; ++r) {
        UNROLL for (int c = 0; c < Vectors; ++c)
          store(scores + r * length + j + c * kLanes, sums[r][c] * op.scale);
      }
    });
  }

  float totals[Rows];
  for (int r = 0; r < Rows; ++r)
    totals[r] = softmax(scores + long(r) * length, length, first(r) - begin, last(r) - begin);

  for (int d = 0; d < dim; d += kSpan) {
    with_size<kVectors>(ceil_div(dim - d, kLanes), [&]<int Vectors>() {
      const T* value = nullptr;
      const auto load_values = [&](long j, Vec* b) INLINE_LAMBDA {
        value = j % kLanes ? value + cache.dim : cache.value(begin + j) + d;
        UNROLL for (int c = 0; c < Vectors; ++c) b[c] = load(value + c * kLanes);
      };
      Vec sums[Rows][Vectors];
      multiply_tile(scores, length, end - begin, load_values, sums);
      for (int r = 0; r < Rows; ++r) {
        float* out = op.out + (long(token(r)) * op.heads + head(r)) * dim;
        for (int c = 0, at = d; c < Vectors; ++c, at += kLanes)
          store_first(out + at, sums[r][c] / totals[r], dim - at);
      }
    });
  }
}

// Attends for the batch's tokens [begin, end), which may belong to several requests.
template <class T>
void attend_span(const Attention& op, int kv_head, int begin, int end) {
  const int group = op.heads / op.kv_heads;
  for (int from = begin, to; from < end; from = to) {
    for (to = from + 1; to < end && op.rows[to] == op.rows[from];) ++to;
    const bool opens_request = from == 0 || op.rows[from - 1] != op.rows[from];
    for (int query = from * group; query < to * group; query += kTileRows)
      with_size<kTileRows>(to * group - query, [&]<int Rows>() {
        attend_tile<T, Rows>(op, kv_head, query, opens_request && query == from * group);
      });
  }
}

inline void attention(Pool& pool, const Attention& op, int tokens) {
  const int span = max(1, min(kTileRows, tokens / (4 * pool.threads())));
  const int spans = ceil_div(tokens, span);
  with_type(op.dtype, [&]<class T>(T) {
    // Every write comes before any read: a request may hit blocks that a batch-mate is filling.
    pool.run(spans, [&](int piece) {
      for (int t = piece * span; t < min(tokens, (piece + 1) * span); ++t) rope_and_cache<T>(op, t);
    });
    pool.run(spans * op.kv_heads, [&](int piece) {
      const int begin = piece % spans * span;
      attend_span<T>(op, piece / spans, begin, min(tokens, begin + span));
    });
  });
}

}  // namespace tailrace::TAILRACE_ISA
