// Ops that only move numbers.
#pragma once

#include "panel.h"

namespace tailrace::TAILRACE_ISA {

// Reads the packed table, so that a model with a tied output head keeps one copy of it.
inline void embed(Pool& pool, const Embed& op, int tokens) {
  const long width = op.table.inputs;
  with_type(op.table.dtype, [&]<class T>(T) {
    pool.run(tokens, [&](int token) {
      const int id = op.ids[token], channel = id % kPanel;
      const T* panel = static_cast<const T*>(op.table.panels) + id / kPanel * width * kPanel;
      for (long k = 0; k < width; ++k)
        op.out[token * width + k] = widen(panel + k * kPanel, channel / kLanes)[channel % kLanes];
    });
  });
}

inline void append_owned(Pool& pool, const AppendOwned& op, int tokens) {
  pool.run(tokens, [&](long token) {
    float* out = op.out + token * (op.width + op.rank);
    memcpy(out, op.x + token * op.width, op.width * sizeof(float));
    const int adapter = op.adapters[op.rows[token]];
    for (int i = 0; i < op.rank; ++i)
      out[op.width + i] = op.owners[i] == adapter ? op.low[token * op.rank + i] : 0;
  });
}

}  // namespace tailrace::TAILRACE_ISA
