// Finds the kernels that this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "ops.h"

namespace tailrace {

struct InstructionSet {
  const char* name;
  const Kernels& kernels;
  const QuantizedKernels& quantized_kernels;
};

// The best one is first.
std::vector<InstructionSet> runnable_instruction_sets();

// Throws std::invalid_argument unless it is runnable.
InstructionSet instruction_set_named(const std::string& name);

}  // namespace tailrace
