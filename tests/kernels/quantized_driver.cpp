// Multiplies by each quantized matrix on stdin, and writes the results to stdout as floats.
// test_other_cpus.py gives the format. It needs no Python, so it also runs under an emulator.
#include <cstdio>
#include <vector>

#include "quantized/products.h"

using namespace tailrace;
using namespace tailrace::TAILRACE_ISA;

struct Case {
  Kind kind;
  Multipliers multipliers;
  Offsets offsets;
  Dtype scale_dtype;
  int group_size, block_size, zero, outputs, inputs, num_panels, panel_bytes, tokens;
};

template <class T>
std::vector<T> read_values(int count) {
  std::vector<T> values(count);
  values.resize(fread(values.data(), sizeof(T), count, stdin));
  return values;
}

int main() {
  Pool pool(2);
  for (Case c; fread(&c, sizeof c, 1, stdin);) {
    const auto panels = read_values<char>(c.num_panels * c.panel_bytes);
    const auto x = read_values<float>(c.tokens * c.inputs);
    const Quantization quantization = {.kind = c.kind,
                                       .multipliers = c.multipliers,
                                       .offsets = c.offsets,
                                       .group_size = c.group_size,
                                       .block_size = c.block_size,
                                       .depth = c.inputs,
                                       .panel_bytes = c.panel_bytes,
                                       .zero = float(c.zero)};
    const Weight weight = {.panels = panels.data(),
                           .dtype = c.scale_dtype,
                           .inputs = c.inputs,
                           .outputs = c.outputs,
                           .quantization = &quantization};
    std::vector<float> out(c.tokens * c.outputs);
    quantized_linear(pool, {.x = x.data(), .weight = weight, .out = out.data()}, c.tokens);
    fwrite(out.data(), sizeof(float), out.size(), stdout);
  }
}
