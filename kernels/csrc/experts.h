// Products with a stack of matrices: a mixture of experts, and a matrix for each head.
//
// Each goes through `linear`, whose bits do not depend on the other rows. A token's experts are
// summed in the order of its own choice. So its result does not depend on the batch.
#pragma once

#include "linear.h"
#include "routing.h"

namespace tailrace::TAILRACE_ISA {

inline long panel_bytes(const Weight& w) {
  if (w.quantization) return w.quantization->panel_bytes;
  return long(w.inputs) * kPanel * (w.dtype == Dtype::float32 ? 4 : 2);
}

// On the calling thread, multiplies `rows` rows by one of `shares` equal shares of a matrix.
inline void linear_share(const float* x, int rows, const Weight& whole, int share, int shares,
                         float* out, long out_stride) {
  if (whole.parts) {  // it has no panels to share out
    const Linear op = {.x = x, .weight = whole, .out = out, .out_stride = out_stride};
    if (share == 0) linear(serial_pool(), op, rows);
    return;
  }
  const int per_panel = panel_outputs(whole);
  const int panels = ceil_div(whole.outputs, per_panel);
  const int begin = panels * share / shares;
  const int end = panels * (share + 1) / shares;
  if (begin == end) return;
  Weight part = whole;
  part.panels = static_cast<const char*>(whole.panels) + begin * panel_bytes(whole);
  if (whole.bias) part.bias += begin * kPanel;
  part.outputs = min(whole.outputs, end * per_panel) - begin * per_panel;
  const Linear op = {
      .x = x, .weight = part, .out = out + begin * per_panel, .out_stride = out_stride};
  linear(serial_pool(), op, rows);
}

// Copies the rows that `source(row)` points to next to each other, into the thread's own buffer.
template <class Source>
const float* gather(int rows, long width, const Source& source) {
  float* gathered = scratch(rows * width, Use::outer_piece);
  for (int r = 0; r < rows; ++r) memcpy(gathered + r * width, source(r), width * sizeof(float));
  return gathered;
}

// How many shares each of `count` matrices is split into, so that every thread has several pieces.
inline int shares_for(const Pool& pool, int count) {
  return pool.threads() == 1 ? 1 : ceil_div(4 * pool.threads(), count);
}

inline void linear_per_head(Pool& pool, const LinearPerHead& op, int tokens) {
  const long inputs = op.weights->inputs;
  const long outputs = op.weights->outputs;
  const int shares = shares_for(pool, op.num_heads);
  pool.run(op.num_heads * shares, [&](int piece) {
    const int head = piece / shares;
    const float* x =
        gather(tokens, inputs, [&](long t) { return op.x + (t * op.num_heads + head) * inputs; });
    linear_share(x, tokens, op.weights[head], piece % shares, shares, op.out + head * outputs,
                 op.num_heads * outputs);
  });
}

// The work of one call. A slot is one of a token's choices. Sorted by expert, slots become rows.
struct Dispatch {
  Dispatch(const Experts& op, long tokens) {
    const long slots = tokens * op.routing.top_k;
    const long experts = op.routing.num_experts;
    const long inner = op.up->outputs;
    const long width = op.down->outputs;
    results = scratch(slots * (width + inner + 4) + 2 * experts + 1, Use::whole_op);
    hidden = results + slots * width;
    weight_of_slot = hidden + slots * inner;
    expert_of_slot = reinterpret_cast<int32_t*>(weight_of_slot + slots);
    row_of_slot = expert_of_slot + slots;
    token_of_row = row_of_slot + slots;
    active = token_of_row + slots;
    first_row = active + experts;
  }

  // A counting sort.
  void sort(const Experts& op, int tokens) {
    const int top_k = op.routing.top_k;
    const int experts = op.routing.num_experts;
    memset(first_row, 0, (experts + 1) * sizeof(int32_t));
    for (int slot = 0; slot < tokens * top_k; ++slot)
      if (any_wanted(op.wanted, slot / top_k, 1))
        row_of_slot[slot] = first_row[expert_of_slot[slot] + 1]++;
    for (int e = 0; e < experts; ++e) {
      if (first_row[e + 1]) active[num_active++] = e;
      first_row[e + 1] += first_row[e];
    }
    for (int slot = 0; slot < tokens * top_k; ++slot)
      if (any_wanted(op.wanted, slot / top_k, 1)) {
        row_of_slot[slot] += first_row[expert_of_slot[slot]];
        token_of_row[row_of_slot[slot]] = slot / top_k;
      }
  }

  // Calls body(expert, first row, rows, share, shares) for each share of each expert in use.
  template <class Body>
  void for_each_share(Pool& pool, const Body& body) const {
    const int shares = shares_for(pool, num_active);
    pool.run(num_active * shares, [&](int piece) {
      const int e = active[piece / shares];
      body(e, long(first_row[e]), first_row[e + 1] - first_row[e], piece % shares, shares);
    });
  }

  float *results, *hidden, *weight_of_slot;
  int32_t *expert_of_slot, *row_of_slot, *token_of_row, *active, *first_row;
  int num_active = 0;
};

inline void experts(Pool& pool, const Experts& op, int tokens) {
  const int top_k = op.routing.top_k;
  const long inputs = op.up->inputs;
  const long inner = op.up->outputs;
  const long width = op.down->outputs;
  Dispatch work(op, tokens);

  for_each_token(pool, tokens, [&](long t) {
    if (!any_wanted(op.wanted, t, 1)) return;
    route(op.routing, op.router_logits + t * op.routing.num_experts,
          work.expert_of_slot + t * top_k, work.weight_of_slot + t * top_k);
  });
  work.sort(op, tokens);
  if (!work.num_active) return;

  work.for_each_share(pool, [&](int expert, long first, int rows, int share, int shares) {
    const float* x =
        gather(rows, inputs, [&](int r) { return op.x + work.token_of_row[first + r] * inputs; });
    linear_share(x, rows, op.up[expert], share, shares, work.hidden + first * inner, inner);
  });
  work.for_each_share(pool, [&](int expert, long first, int rows, int share, int shares) {
    linear_share(work.hidden + first * inner, rows, op.down[expert], share, shares,
                 work.results + first * width, width);
  });

  for_each_token(pool, tokens, [&](long t) {
    if (!any_wanted(op.wanted, t, 1)) return;
    for (int i = 0; i < width; i += kLanes) {
      Vec sum = {};
      for (long slot = t * top_k; slot < (t + 1) * top_k; ++slot) {
        const Vec result = load_first(work.results + work.row_of_slot[slot] * width + i, width - i);
        sum = fma(splat(work.weight_of_slot[slot]), result, sum);
      }
      store_first(op.out + t * width + i, sum, width - i);
    }
  });
}

}  // namespace tailrace::TAILRACE_ISA
