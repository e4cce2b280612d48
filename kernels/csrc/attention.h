// Paged attention over a ragged batch. Prefill and decode are the same code.
//
// Keys come in chunks, and a running softmax joins them. Chunks and lanes align to absolute
// positions, and a key that a query cannot see adds an exact zero, so a query's bits do not depend
// on the queries beside it.
#pragma once

#include "cache.h"
#include "tile.h"

namespace tailrace::TAILRACE_ISA {

constexpr int kChunk = 64;
constexpr int kSpanTokens = 2 * kTileRows;  // their queries share a chunk while it is in L1

inline int first_seen(const Attention& op, int token) {
  return op.window ? max(0, op.positions[token] + 1 - op.window) : 0;
}

// Asks for a chunk a little at a time, as four streams, while the one before it is computed.
struct ChunkAhead {
  static constexpr int kStreams = 4, kSlots = kChunk / kStreams;

  ChunkAhead() = default;

  template <class T>
  ChunkAhead(const HeadCache<T>& cache, int chunk, int last) {
    for (int i = 0; i < kStreams; ++i) {
      const int position = min(chunk + i * kSlots, last / kSlots * kSlots);
      at[i] = reinterpret_cast<const char*>(cache.block(position) + (position & cache.mask) * 2 * cache.dim);
    }
  }

  template <int Bytes>
  ALWAYS_INLINE void fetch() {
    if (!at[0]) return;
    UNROLL for (int line = 0; line < Bytes / kStreams; line += kCacheLine) {
      UNROLL for (int i = 0; i < kStreams; ++i) __builtin_prefetch(at[i] + done + line, 0, 2);
    }
    done += Bytes / kStreams;
  }

  const char* at[kStreams] = {};
  long done = 0;
};

// One query's running softmax, in base 2.
struct Softmax {
  Vec totals;
  float top;
  int first, end;  // the positions that it sees
};

// Turns a chunk's scores into weights, and gives the factors that earlier weights shrink by. Each
// stage goes through all rows, so that one row's latency hides behind the next.
template <int Rows>
ALWAYS_INLINE void weigh(float* scores, int chunk, Softmax* softmax, float* shrink) {
  for (int r = 0; r < Rows; ++r) {
    float* row = scores + r * kChunk;
    for (int j = 0; j < min(kChunk, softmax[r].first - chunk); ++j) row[j] = -kInfinity;
    for (int j = max(0, softmax[r].end - chunk); j < kChunk; ++j) row[j] = -kInfinity;
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    Vec tops = splat(softmax[r].top);
    UNROLL for (int j = 0; j < kChunk; j += kLanes) tops = max(tops, load(scores + r * kChunk + j));
    const float top = max_lanes(tops);
    shrink[r] = softmax[r].top - top;
    softmax[r].top = top;
  }
  NO_UNROLL for (int r = 0; r < Rows; ++r) {
    const Vec top = splat(softmax[r].top), factor = exp2_of_negative(splat(shrink[r]));
    Vec totals = softmax[r].totals * factor;
    UNROLL for (int j = 0; j < kChunk; j += kLanes) {
      const Vec weights = exp2_of_negative(load(scores + r * kChunk + j) - top);
      store(scores + r * kChunk + j, weights);
      totals += weights;
    }
    softmax[r].totals = totals, shrink[r] = factor[0];
  }
}

// Adds a chunk's keys and values to `Rows` queries. Queries and outputs are `cache.dim` apart.
template <class T, int Rows>
void attend_tile(const HeadCache<T> cache, int dim, int chunk, const float* queries, Softmax* softmax,
                 float* outputs, ChunkAhead ahead) {
  // A decode has few rows, and needs a wider tile to keep enough sums in flight.
  constexpr int kVectors = Rows <= 3 ? 4 : kTileVectors, kWidth = kVectors * kLanes;
  const int count = min(kChunk, softmax[Rows - 1].end - chunk), length = ceil_div(count, kLanes) * kLanes;
  alignas(kCacheLine) float scores[Rows * kChunk];

  for (int j = 0; j < length; j += kWidth)
    with_size<kVectors>((length - j) / kLanes, [&]<int Vectors>() INLINE_LAMBDA {
      const T* keys[Vectors];
      UNROLL for (int c = 0; c < Vectors; ++c) keys[c] = cache.key(chunk + j + c * kLanes);
      long offset = -(cache.mask + 1);
      const auto next_keys = [&](long, long i) INLINE_LAMBDA {
        if (i == 0) ahead.fetch<kRun * kWidth * sizeof(T)>();
        offset = opaque(offset + cache.mask + 1);
        return [&](int c) INLINE_LAMBDA { return load(keys[c] + offset); };
      };
      Vec sums[Rows][Vectors] = {};
      multiply_tile(queries, cache.dim, dim, next_keys, sums);
      for_each_sum<Rows, Vectors>(
          [&](int r, int c) INLINE_LAMBDA { store(scores + r * kChunk + j + c * kLanes, sums[r][c]); });
    });

  float shrink[Rows];
  weigh<Rows>(scores, chunk, softmax, shrink);

  for (int d = 0; d < dim; d += kWidth)
    with_size<kVectors>(ceil_div(dim - d, kLanes), [&]<int Vectors>() INLINE_LAMBDA {
      const T* value = nullptr;
      const auto next_values = [&](long run, long i) INLINE_LAMBDA {
        if (i == 0) ahead.fetch<kRun * kWidth * sizeof(T)>();
        value = opaque(i ? value + cache.dim : cache.value(chunk + run) + d);
        return [&](int c) INLINE_LAMBDA { return load(value + c * kLanes); };
      };
      const auto at = [&](int r, int c) INLINE_LAMBDA { return outputs + r * cache.dim + d + c * kLanes; };
      Vec sums[Rows][Vectors];
      for_each_sum<Rows, Vectors>(
          [&](int r, int c) INLINE_LAMBDA { sums[r][c] = load(at(r, c)) * shrink[r]; });
      multiply_tile(scores, kChunk, count, next_values, sums);
      for_each_sum<Rows, Vectors>([&](int r, int c) INLINE_LAMBDA { store(at(r, c), sums[r][c]); });
    });
}

// Attends for the batch's tokens [from, to) of one request. Query q is head q % group of token
// q / group. `next` is what the caller will read afterwards.
template <class T>
void attend_tokens(const Attention& op, int kv_head, int from, int to, const ChunkAhead& next) {
  const int group = op.heads / op.kv_heads, dim = op.head_dim, count = (to - from) * group;
  const long padded = op.padded_dim;
  const float scale = op.scale * kLog2E;
  float* queries = scratch(count * (2 * padded + sizeof(Softmax) / sizeof(float)));
  float* outputs = static_cast<float*>(memset(queries + count * padded, 0, count * padded * sizeof(float)));
  Softmax* softmax = reinterpret_cast<Softmax*>(outputs + count * padded);
  for (int token = from, q = 0; token < to; ++token)
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head, ++q) {
      softmax[q] = {Vec{}, -__FLT_MAX__, first_seen(op, token), op.positions[token] + 1};
      for (int d = 0; d < dim; d += kLanes)
        store(queries + q * padded + d, load_first(head_of(op, token, head) + d, dim - d) * scale);
    }

  const HeadCache<T> cache(op, from, kv_head);
  const int last = op.positions[to - 1];
  for (int chunk = softmax[0].first / kChunk * kChunk; chunk <= last; chunk += kChunk) {
    const ChunkAhead ahead = chunk + kChunk <= last ? ChunkAhead(cache, chunk + kChunk, last) : next;
    for (int q = 0; q < count; q += kTileRows)
      with_size<kTileRows>(count - q, [&]<int Rows>() {
        if (softmax[q + Rows - 1].end > chunk)
          attend_tile<T, Rows>(cache, dim, chunk, queries + q * padded, softmax + q, outputs + q * padded,
                               q + Rows == count ? ahead : ChunkAhead());
      });
  }

  for (long token = from, q = 0; token < to; ++token)
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head, ++q) {
      const float share = 1 / sum_lanes(softmax[q].totals);
      float* out = op.out + (token * op.heads + head) * dim;
      for (int d = 0; d < dim; d += kLanes)
        store_first(out + d, load(outputs + q * padded + d) * share, dim - d);
    }
}

template <class T>
void attention_in(Pool& pool, const Attention& op, int tokens) {
  const int span = max(1, min(kSpanTokens, tokens / (8 * pool.threads()) * 2));
  const int spans = ceil_div(tokens, span);
  // Every write comes before any read: a request may hit blocks that a batch-mate is filling.
  pool.run(spans, [&](int piece) {
    for (int t = piece * span; t < min(tokens, (piece + 1) * span); ++t) rope_and_cache<T>(op, t);
  });
  pool.run(spans * op.kv_heads, [&](int piece) {
    const int kv_head = piece / spans, begin = piece % spans * span, end = min(tokens, begin + span);
    for (int from = begin, to; from < end; from = to) {
      for (to = from + 1; to < end && op.rows[to] == op.rows[from];) ++to;
      if (!any_wanted(op.wanted, from, to - from)) continue;
      const int next = to % tokens;
      const HeadCache<T> cache(op, next, min(kv_head + to / tokens, op.kv_heads - 1));
      const ChunkAhead ahead(cache, first_seen(op, next) / kChunk * kChunk, op.positions[next]);
      attend_tokens<T>(op, kv_head, from, to, ahead);
    }
  });
}

inline void attention(Pool& pool, const Attention& op, int tokens) {
  with_type(op.dtype, [&]<class T>(T) { attention_in<T>(pool, op, tokens); });
}

}  // namespace tailrace::TAILRACE_ISA
