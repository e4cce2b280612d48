// Finds each request's tokens in a batch, for the ops that must take them in order.
#pragma once

#include "vec.h"

namespace tailrace::TAILRACE_ISA {

// One request's tokens are [from, to). Those from `tentative` on must not change its state.
struct Sequence {
  int from, tentative, to;
  long row;
  bool has_state;  // false at position 0, where the stored state is another request's
};

// Writes the batch's sequences to `found`, which has room for `tokens`, and returns their number.
inline int find_sequences(const Sequences& batch, int tokens, Sequence* found) {
  int count = 0;
  for (int from = 0, to; from < tokens; from = to) {
    to = from + 1;
    while (to < tokens && batch.rows[to] == batch.rows[from]) ++to;
    int tentative = to;
    while (batch.tentative && tentative > from && batch.tentative[tentative - 1]) --tentative;
    found[count++] = {from, tentative, to, batch.rows[from], batch.positions[from] > 0};
  }
  return count;
}

constexpr int kFloatsPerSequence = sizeof(Sequence) / sizeof(float);

}  // namespace tailrace::TAILRACE_ISA
