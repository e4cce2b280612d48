// Embedding lookup.
#pragma once

#include "panel.h"

namespace tailrace::TAILRACE_ISA {

// Reads the packed table, so that a model with a tied output head keeps only one copy of it.
inline void embed(Pool& pool, const Embed& op, int tokens) {
  if (op.table.quantization) return op.table.quantization->kernels->embed(pool, op, tokens);
  const long width = op.table.inputs;
  with_type(op.table.dtype, [&]<class T>(T) {
    pool.run(tokens, [&](int token) {
      const int id = op.ids[token];
      const int channel = id % kPanel;
      const T* panel = static_cast<const T*>(op.table.panels) + id / kPanel * width * kPanel;
      for (long k = 0; k < width; ++k)
        op.out[token * width + k] = widen(panel + k * kPanel, channel / kLanes)[channel % kLanes];
    });
  });
}

}  // namespace tailrace::TAILRACE_ISA
