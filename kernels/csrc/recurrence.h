// The gated delta rule and Mamba2's scan. For each head and token, with a matrix S as the state:
//
//   u = strength * (v - decay * k S)    for the delta rule, and strength * v for Mamba2
//   S = decay * S + outer(k, u)
//   out = q S + skip * v
//
// Prompts and decodes both take one token at a time, so chunking changes no bit. The columns of S
// do not depend on each other. They are stored in strips, each of which stays in L1 while all of a
// request's tokens pass over it.
#pragma once

#include "sequences.h"
#include "tile.h"

namespace tailrace::TAILRACE_ISA {

constexpr int kStripVectors = 2;
constexpr int kStrip = kStripVectors * kLanes;  // it divides STATE_STRIP of params.py

// What all strips of a head share, for each token.
struct Gates {
  Strided q, k;
  float *decay, *strength;  // [token][head]
};

inline void l2_normalize(const float* x, float* out, int width, float factor) {
  Vec squares = {};
  for (int i = 0; i < width; i += kLanes) {
    const Vec v = load_first(x + i, width - i);
    squares = fma(v, v, squares);
  }
  const float scale = factor / __builtin_sqrtf(sum_lanes(squares) + 1e-6f);
  for (int i = 0; i < width; i += kLanes)
    store_first(out + i, load_first(x + i, width - i) * scale, width - i);
}

inline float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }

inline void prepare_gates(const Recurrence& op, const Gates& gates, long token) {
  for (int h = 0; h < op.num_heads; ++h) {
    const float unclamped = softplus(row_of(op.dt, token)[h] + op.dt_bias[h]);
    const float dt = min(max(unclamped, op.min_dt), op.max_dt);
    const long index = token * op.num_heads + h;
    gates.decay[index] = exp(splat(-op.decay_rates[h] * dt))[0];
    gates.strength[index] = op.beta.data ? sigmoid(splat(row_of(op.beta, token)[h]))[0] : dt;
  }
  if (!op.beta.data) return;
  const float q_scale = 1 / __builtin_sqrtf(op.key_dim);
  for (int d = 0; d < op.num_key_heads * op.key_dim; d += op.key_dim) {
    l2_normalize(row_of(op.q, token) + d, row_of(gates.q, token) + d, op.key_dim, q_scale);
    l2_normalize(row_of(op.k, token) + d, row_of(gates.k, token) + d, op.key_dim, 1);
  }
}

// Passes the tokens [from, to) over the strip of `head` that begins at `column`.
//
// The delta rule needs k S before it can write S. One pass over the strip therefore also computes
// that for the next token. It adds the same terms in the same order as the first token's own pass.
template <bool IsDelta>
void scan_strip(const Recurrence& op, const Gates& gates, int head, int column, int from, int to,
                float* strip) {
  constexpr int kAhead = 4096 / sizeof(float);  // strips follow each other, so this runs on
  const int key_dim = op.key_dim;
  const int key_start = head / (op.num_heads / op.num_key_heads) * key_dim;
  const long value_start = long(head) * op.value_dim + column;
  const auto columns_in = [&](int c) { return max(0, op.value_dim - column - c * kLanes); };

  Vec recalled[kStripVectors] = {};
  if constexpr (IsDelta) {
    const float* k = row_of(gates.k, from) + key_start;
    for (int i = 0; i < key_dim; ++i) {
      UNROLL for (int c = 0; c < kStripVectors; ++c) {
        __builtin_prefetch(strip + i * kStrip + c * kLanes + kAhead, 1, 2);
        recalled[c] = fma(splat(k[i]), load(strip + i * kStrip + c * kLanes), recalled[c]);
      }
    }
  }
  for (long t = from; t < to; ++t) {
    const float* q = row_of(gates.q, t) + key_start;
    const float* k = row_of(gates.k, t) + key_start;
    const float* next_k = row_of(gates.k, min(t + 1, to - 1L)) + key_start;
    const Vec decay = splat(gates.decay[t * op.num_heads + head]);
    const float strength = gates.strength[t * op.num_heads + head];
    Vec u[kStripVectors];
    Vec out[kStripVectors];
    UNROLL for (int c = 0; c < kStripVectors; ++c) {
      const Vec v = load_first(row_of(op.v, t) + value_start + c * kLanes, columns_in(c));
      u[c] = strength * (v - decay * recalled[c]);
      out[c] = op.skip ? op.skip[head] * v : Vec{};
      recalled[c] = Vec{};
    }
    for (int i = 0; i < key_dim; ++i) {
      const Vec k_i = splat(k[i]);
      const Vec q_i = splat(q[i]);
      const Vec next_k_i = splat(next_k[i]);
      UNROLL for (int c = 0; c < kStripVectors; ++c) {
        float* place = strip + i * kStrip + c * kLanes;
        // decay * S may be subnormal, which is slow unless it stays inside a fused operation.
        const Vec updated = fma(decay, load(place), k_i * u[c]);
        store(place, updated);
        out[c] = fma(q_i, updated, out[c]);
        if constexpr (IsDelta) recalled[c] = fma(next_k_i, updated, recalled[c]);
      }
    }
    float* target = op.out + t * op.num_heads * op.value_dim + value_start;
    UNROLL for (int c = 0; c < kStripVectors; ++c)
      store_first(target + c * kLanes, out[c], columns_in(c));
  }
}

inline void scan_head(const Recurrence& op, const Gates& gates, const Sequence& sequence,
                      int head) {
  const auto scan = op.beta.data ? scan_strip<true> : scan_strip<false>;
  const int strips = ceil_div(op.value_dim, kStrip);
  const long size = long(op.key_dim) * kStrip;
  const long bytes = size * sizeof(float);
  for (int s = 0; s < strips; ++s) {
    float* strip = row_of(op.states, sequence.row) + (head * strips + s) * size;
    const bool has_final = sequence.tentative > sequence.from;
    if (has_final) {
      if (!sequence.has_state) memset(strip, 0, bytes);
      scan(op, gates, head, s * kStrip, sequence.from, sequence.tentative, strip);
    }
    if (sequence.to > sequence.tentative) {
      float* copy = scratch(size);
      if (has_final || sequence.has_state) {
        memcpy(copy, strip, bytes);
      } else {
        memset(copy, 0, bytes);
      }
      scan(op, gates, head, s * kStrip, sequence.tentative, sequence.to, copy);
    }
  }
}

inline void recurrence(Pool& pool, const Recurrence& op, int tokens) {
  const long key_width = long(op.num_key_heads) * op.key_dim;
  float* memory =
      scratch(tokens * (kFloatsPerSequence + 2 * op.num_heads + 2 * key_width), Use::whole_op);
  auto* sequences = reinterpret_cast<Sequence*>(memory);
  Gates gates = {.q = op.q, .k = op.k};
  gates.decay = memory + tokens * kFloatsPerSequence;
  gates.strength = gates.decay + tokens * op.num_heads;
  if (op.beta.data) {
    gates.q = {gates.strength + tokens * op.num_heads, key_width};
    gates.k = {gates.q.data + tokens * key_width, key_width};
  }
  for_each_token(pool, tokens, [&](long t) { prepare_gates(op, gates, t); });
  const int count = find_sequences(op.batch, tokens, sequences);
  pool.run(count * op.num_heads, [&](int piece) {
    scan_head(op, gates, sequences[piece / op.num_heads], piece % op.num_heads);
  });
}

}  // namespace tailrace::TAILRACE_ISA
