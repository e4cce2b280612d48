// Paged attention over a ragged batch. Prefill and decode use the same code.
//
// Keys are read in chunks, and an online softmax combines the chunks. Chunks and SIMD lanes align
// to absolute positions, and a key that a query cannot see adds exactly zero. So a query's bits do
// not depend on the other queries in the batch.
#pragma once

#include "cache.h"
#include "tile.h"

namespace tailrace::TAILRACE_ISA {

// A thread takes up to this many tokens at once, so that their queries all find a chunk in L1.
constexpr int kSpanTokens = 2 * kTileRows;

// The first position that a token attends to.
inline int first_visible(const Attention& op, int token) {
  if (!op.sliding_window) return 0;
  const int behind = max(op.sliding_window - 1, op.num_behind ? op.num_behind[token] : 0);
  return max(0, op.positions[token] - behind);
}

// Like the first one, it never decreases from one token of a request to the next.
inline int last_visible(const Attention& op, int token) {
  return op.positions[token] + (op.num_ahead ? op.num_ahead[token] : 0);
}

// Prefetches a chunk piecemeal, as four streams, while the chunk before it is computed. A
// default-constructed one fetches nothing.
struct ChunkPrefetcher {
  static constexpr int kStreams = 4;
  static constexpr int kSlots = kChunk / kStreams;

  ChunkPrefetcher() = default;

  template <class T>
  ChunkPrefetcher(const HeadCache<T>& cache, int chunk, int last) {
    for (int i = 0; i < kStreams; ++i) {
      const int position = min(chunk + i * kSlots, last / kSlots * kSlots);
      addresses[i] = reinterpret_cast<const char*>(cache.block(position) +
                                                   (position & cache.mask) * 2 * cache.dim);
    }
  }

  template <int Bytes>
  ALWAYS_INLINE void fetch() {
    if (!addresses[0]) return;
    UNROLL for (int line = 0; line < Bytes / kStreams; line += kCacheLine) {
      UNROLL for (int i = 0; i < kStreams; ++i)
        __builtin_prefetch(addresses[i] + done + line, 0, 2);
    }
    done += Bytes / kStreams;
  }

  const char* addresses[kStreams] = {};
  long done = 0;
};

// One query's online softmax, in base 2.
struct Softmax {
  Vec totals;  // the sum of the weights so far, by lane
  float max_score;
  int first, end;  // the positions that the query sees
};

// Turns a chunk's scores into weights in place, and sets `rescale` to the factor that each query's
// earlier output must be multiplied by. Each stage loops over all rows, which hides their latency.
template <int Rows>
ALWAYS_INLINE void update_softmax(float* scores, int chunk, Softmax* softmax, float* rescale) {
  for (int r = 0; r < Rows; ++r) {
    float* row = scores + r * kChunk;
    for (int j = 0; j < min(kChunk, softmax[r].first - chunk); ++j) row[j] = -kInfinity;
    for (int j = max(0, softmax[r].end - chunk); j < kChunk; ++j) row[j] = -kInfinity;
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    Vec tops = splat(softmax[r].max_score);
    UNROLL for (int j = 0; j < kChunk; j += kLanes) tops = max(tops, load(scores + r * kChunk + j));
    const float top = max_lanes(tops);
    rescale[r] = softmax[r].max_score - top;
    softmax[r].max_score = top;
  }
  NO_UNROLL for (int r = 0; r < Rows; ++r) {
    const Vec top = splat(softmax[r].max_score);
    const Vec factor = exp2_of_negative(splat(rescale[r]));
    Vec totals = softmax[r].totals * factor;
    UNROLL for (int j = 0; j < kChunk; j += kLanes) {
      const Vec weights = exp2_of_negative(load(scores + r * kChunk + j) - top);
      store(scores + r * kChunk + j, weights);
      totals += weights;
    }
    softmax[r].totals = totals;
    rescale[r] = factor[0];
  }
}

// Attends `Rows` queries to the chunk that starts at position `chunk`, and updates their outputs.
// The rows of `queries` and of `outputs` are `cache.dim` apart.
template <class T, int Rows>
void attend_tile(const Attention& op, const HeadCache<T> cache, int chunk, const float* queries,
                 Softmax* softmax, float* outputs, ChunkPrefetcher prefetcher) {
  // A decode has few rows, and needs a wider tile to keep enough sums in flight.
  constexpr int kVectors = Rows <= 3 ? 4 : kTileVectors;
  constexpr int kWidth = kVectors * kLanes;
  const int key_dim = op.head_dim;
  const int dim = value_dim(op);
  const long key_stride = cache.key_stride();
  const int count = min(kChunk, softmax[Rows - 1].end - chunk);
  const int length = ceil_div(count, kLanes) * kLanes;
  alignas(kCacheLine) float scores[Rows * kChunk];

  // scores = queries * keys
  for (int j = 0; j < length; j += kWidth)
    with_size<kVectors>((length - j) / kLanes, [&]<int Vectors>() INLINE_LAMBDA {
      const T* keys[Vectors];
      UNROLL for (int c = 0; c < Vectors; ++c) keys[c] = cache.key(chunk + j + c * kLanes);
      long offset = -key_stride;
      const auto next_keys = [&](long, long i) INLINE_LAMBDA {
        if (i == 0) prefetcher.fetch<kRun * kWidth * sizeof(T)>();
        offset = opaque(offset + key_stride);
        return [&](int c) INLINE_LAMBDA { return load(keys[c] + offset); };
      };
      Vec sums[Rows][Vectors] = {};
      multiply_tile(queries, cache.dim, key_dim, next_keys, sums);
      for_each_sum<Rows, Vectors>([&](int r, int c) INLINE_LAMBDA {
        store(scores + r * kChunk + j + c * kLanes, sums[r][c]);
      });
    });

  if (op.soft_cap)
    for (float* row = scores; row < scores + Rows * kChunk; row += kChunk)
      for (int j = 0; j < length; j += kLanes)
        store(row + j, soft_cap(load(row + j), op.soft_cap * kLog2E));

  float rescale[Rows];
  update_softmax<Rows>(scores, chunk, softmax, rescale);

  // outputs = outputs * rescale + weights * values
  for (int d = 0; d < dim; d += kWidth)
    with_size<kVectors>(ceil_div(dim - d, kLanes), [&]<int Vectors>() INLINE_LAMBDA {
      const T* value = nullptr;
      const auto next_values = [&](long run, long i) INLINE_LAMBDA {
        if (i == 0) prefetcher.fetch<kRun * kWidth * sizeof(T)>();
        value = opaque(i ? value + cache.dim : cache.value(chunk + run) + d);
        return [&](int c) INLINE_LAMBDA { return load(value + c * kLanes); };
      };
      const auto output = [&](int r, int c) INLINE_LAMBDA {
        return outputs + r * cache.dim + d + c * kLanes;
      };
      Vec sums[Rows][Vectors];
      for_each_sum<Rows, Vectors>(
          [&](int r, int c) INLINE_LAMBDA { sums[r][c] = load(output(r, c)) * rescale[r]; });
      multiply_tile(scores, kChunk, count, next_values, sums);
      for_each_sum<Rows, Vectors>(
          [&](int r, int c) INLINE_LAMBDA { store(output(r, c), sums[r][c]); });
    });
}

// Computes attention for the batch's tokens [from, to), which belong to one request, and for the
// `group` query heads that share `kv_head`. Query q is head q % group of token from + q / group.
// `next` prefetches the chunk that the caller will need afterwards.
template <class T>
void attend_tokens(const Attention& op, int kv_head, int from, int to,
                   const ChunkPrefetcher& next) {
  const int group = op.num_heads / op.num_kv_heads;
  const int dim = value_dim(op);
  const int count = (to - from) * group;
  const long padded = op.padded_dim;
  const float scale = op.scale * kLog2E;
  float* queries = scratch(count * (2 * padded + sizeof(Softmax) / sizeof(float)));
  float* outputs = queries + count * padded;
  memset(outputs, 0, count * padded * sizeof(float));
  Softmax* softmax = reinterpret_cast<Softmax*>(outputs + count * padded);
  for (int token = from, q = 0; token < to; ++token)
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head, ++q) {
      softmax[q] = {Vec{}, -__FLT_MAX__, first_visible(op, token), last_visible(op, token) + 1};
      const float* query = head_of(op, op.q, token, head);
      for (int d = 0; d < op.head_dim; d += kLanes)
        store(queries + q * padded + d, load_first(query + d, op.head_dim - d) * scale);
    }

  HeadCache<T> cache(op, from, kv_head);
  const int last = last_visible(op, to - 1);
  for (int chunk = softmax[0].first / kChunk * kChunk; chunk <= last; chunk += kChunk) {
    ChunkPrefetcher prefetcher;
    if (op.latent_dim) {
      float* buffer = scratch(kChunk * padded, Use::outer_piece);
      cache.transpose_chunk(chunk, last, reinterpret_cast<T*>(buffer));
    } else {
      prefetcher = chunk + kChunk <= last ? ChunkPrefetcher(cache, chunk + kChunk, last) : next;
    }
    for (int q = 0; q < count; q += kTileRows)
      with_size<kTileRows>(count - q, [&]<int Rows>() {
        if (softmax[q + Rows - 1].end > chunk)
          attend_tile<T, Rows>(op, cache, chunk, queries + q * padded, softmax + q,
                               outputs + q * padded,
                               q + Rows == count ? prefetcher : ChunkPrefetcher());
      });
  }

  for (long token = from, q = 0; token < to; ++token)
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head, ++q) {
      float total = sum_lanes(softmax[q].totals);
      // A sink is one more score, whose value is zero.
      if (op.sinks) total += exp(splat(op.sinks[head] - softmax[q].max_score / kLog2E))[0];
      const float inverse_total = 1 / total;
      float* out = op.out + (token * op.num_heads + head) * dim;
      for (int d = 0; d < dim; d += kLanes)
        store_first(out + d, load(outputs + q * padded + d) * inverse_total, dim - d);
    }
}

template <class T>
void attention_with_cache_type(Pool& pool, const Attention& op, int tokens) {
  const int span = max(1, min(kSpanTokens, tokens / (8 * pool.threads()) * 2));
  const int spans = ceil_div(tokens, span);
  // All writes come before any read, because a prefix hit may share blocks that another request in
  // this batch is filling.
  pool.run(spans, [&](int piece) {
    for (int t = piece * span; t < min(tokens, (piece + 1) * span); ++t) rope_and_cache<T>(op, t);
  });
  pool.run(spans * op.num_kv_heads, [&](int piece) {
    const int kv_head = piece / spans;
    const int begin = piece % spans * span;
    const int end = min(tokens, begin + span);
    for (int from = begin, to; from < end; from = to) {
      to = from + 1;
      while (to < end && op.rows[to] == op.rows[from]) ++to;
      if (!any_wanted(op.wanted, from, to - from)) continue;
      // After the batch's last token comes its first one again, for the next KV head.
      const int next = to % tokens;
      const HeadCache<T> cache(op, next, min(kv_head + to / tokens, op.num_kv_heads - 1));
      const ChunkPrefetcher prefetcher(cache, first_visible(op, next) / kChunk * kChunk,
                                       op.positions[next]);
      attend_tokens<T>(op, kv_head, from, to, prefetcher);
    }
  });
}

inline void attention(Pool& pool, const Attention& op, int tokens) {
  with_type(op.dtype, [&]<class T>(T) { attention_with_cache_type<T>(pool, op, tokens); });
}

}  // namespace tailrace::TAILRACE_ISA
