// Compiled once for each instruction set, into the namespace that TAILRACE_ISA names.
#include "attention.h"
#include "conv.h"
#include "embed.h"
#include "experts.h"
#include "linear.h"
#include "lora.h"
#include "norm.h"
#include "pointwise.h"
#include "recurrence.h"
#include "sample.h"

namespace tailrace::TAILRACE_ISA {

extern const Kernels kernels;
const Kernels kernels = {
    .lanes = kLanes,
    .embed = embed,
    .norm = norm,
    .pointwise = pointwise,
    .linear = linear,
    .linear_per_head = linear_per_head,
    .experts = experts,
    .lora = lora,
    .attention = attention,
    .conv = conv,
    .recurrence = recurrence,
    .sample = sample,
};

}  // namespace tailrace::TAILRACE_ISA
