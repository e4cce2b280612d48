// Compiled once for each instruction set, into the namespace that TAILRACE_ISA names.
#include "attention.h"
#include "embed.h"
#include "linear.h"
#include "lora.h"
#include "norm.h"
#include "sample.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace tailrace::TAILRACE_ISA {

extern const Kernels kernels;
const Kernels kernels = {
    NAME_OF(TAILRACE_ISA), kLanes, embed, norm, linear, lora, attention, sample};

}  // namespace tailrace::TAILRACE_ISA
