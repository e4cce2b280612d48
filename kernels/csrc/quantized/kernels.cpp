// Compiled once for each instruction set, into the namespace that TAILRACE_ISA names.
#include "embed.h"
#include "products.h"

namespace tailrace::TAILRACE_ISA {

extern const QuantizedKernels quantized_kernels;
const QuantizedKernels quantized_kernels = {.embed = quantized_embed, .linear = quantized_linear};

}  // namespace tailrace::TAILRACE_ISA
