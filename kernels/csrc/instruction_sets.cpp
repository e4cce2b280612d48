#include "instruction_sets.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tailrace {

#define DECLARE_ISA(name)                          \
  namespace name {                                 \
  extern const Kernels kernels;                    \
  extern const QuantizedKernels quantized_kernels; \
  }
DECLARE_ISA(portable)
DECLARE_ISA(neon)
DECLARE_ISA(neon_dot)
DECLARE_ISA(neon_bf16)
DECLARE_ISA(avx2)
DECLARE_ISA(avx2_vnni)
DECLARE_ISA(avx512)
DECLARE_ISA(avx512_vnni)
DECLARE_ISA(avx512_bf16)

#if defined(__x86_64__)

std::vector<InstructionSet> runnable_instruction_sets() {
  std::vector<InstructionSet> found;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
#if defined(TAILRACE_HAS_avx512_bf16)
      // On Intel's cores, the instruction is no faster than the two multiply-adds that it replaces.
      if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni") &&
          __builtin_cpu_is("amd"))
        found.push_back({"avx512_bf16", avx512::kernels, avx512_bf16::quantized_kernels});
#endif
      if (__builtin_cpu_supports("avx512vnni"))
        found.push_back({"avx512_vnni", avx512::kernels, avx512_vnni::quantized_kernels});
      found.push_back({"avx512", avx512::kernels, avx512::quantized_kernels});
    }
#if defined(TAILRACE_HAS_avx2_vnni)
    // Not every compiler that has these instructions can ask for them by name.
    unsigned eax, ebx, ecx, edx;
    if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI))
      found.push_back({"avx2_vnni", avx2::kernels, avx2_vnni::quantized_kernels});
#endif
    found.push_back({"avx2", avx2::kernels, avx2::quantized_kernels});
  }
  found.push_back({"portable", portable::kernels, portable::quantized_kernels});
  return found;
}

#elif defined(__aarch64__)

static bool has_dot_products() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}

std::vector<InstructionSet> runnable_instruction_sets() {
  std::vector<InstructionSet> found;
#if defined(TAILRACE_HAS_neon_bf16) && defined(HWCAP2_BF16)
  if (has_dot_products() && (getauxval(AT_HWCAP2) & HWCAP2_BF16))
    found.push_back({"neon_bf16", neon::kernels, neon_bf16::quantized_kernels});
#endif
  if (has_dot_products()) found.push_back({"neon_dot", neon::kernels, neon_dot::quantized_kernels});
  found.push_back({"neon", neon::kernels, neon::quantized_kernels});
  return found;
}

#else

std::vector<InstructionSet> runnable_instruction_sets() {
  return {{"portable", portable::kernels, portable::quantized_kernels}};
}

#endif

InstructionSet instruction_set_named(const std::string& name) {
  for (const InstructionSet& isa : runnable_instruction_sets())
    if (name == isa.name) return isa;
  throw std::invalid_argument("this CPU cannot run the " + name + " kernels");
}

}  // namespace tailrace
