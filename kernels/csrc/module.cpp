// The Python binding. Tensors arrive as raw addresses, so the caller must check their shapes and
// dtypes, and keep them alive for as long as the program that uses them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "ops.h"

namespace nb = nanobind;

namespace tailrace {

#define DECLARE_ISA(name)       \
  namespace name {              \
  extern const Kernels kernels; \
  }
DECLARE_ISA(portable)
DECLARE_ISA(neon)
DECLARE_ISA(avx2)
DECLARE_ISA(avx512)

namespace {

// The instruction sets that this CPU can run, best first.
std::vector<const Kernels*> runnable() {
#if defined(__x86_64__)
  std::vector<const Kernels*> found;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      found.push_back(&avx512::kernels);
    found.push_back(&avx2::kernels);
  }
  found.push_back(&portable::kernels);
  return found;
#elif defined(__aarch64__)
  return {&neon::kernels};
#else
  return {&portable::kernels};
#endif
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : runnable())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this CPU cannot run the " + name + " kernels");
}

// One instruction set's kernels, and the threads that run them.
struct Device {
  Device(const std::string& isa, int threads) : kernels(kernels_named(isa)), pool(threads) {}
  const Kernels& kernels;
  Pool pool;
};

// A recorded sequence of ops, replayed for any number of tokens with one call from Python.
struct Program {
  explicit Program(Device& device) : device(device) {}

  template <class Op>
  void add(void (*kernel)(Pool&, const Op&, int), const Op& op) {
    steps.push_back([kernel, op, &pool = device.pool](int tokens) { kernel(pool, op, tokens); });
  }

  Device& device;
  std::vector<std::function<void(int)>> steps;
};

using Address = uintptr_t;  // 0 is a null pointer

// Converts an address to the pointer type of whichever field it initializes.
struct At {
  Address address;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(address);
  }
};

void new_weight(Weight* self, Address panels, Address bias, Dtype dtype, Activation activation,
                int bits, int inputs, int outputs) {
  new (self) Weight{At{panels}, At{bias}, dtype, activation, bits, inputs, outputs};
}

// Owns the array that an AdapterTable points to. It must not grow once a program uses it.
struct Adapters {
  void add(int number, const Weight& a, const Weight& b) {
    if (number >= int(by_number.size())) by_number.resize(number + 1);
    by_number[number] = {a, b};
    table.adapters = by_number.data();
    table.size = int(by_number.size());
    table.max_rank = std::max(table.max_rank, a.outputs);
    table.outputs = b.outputs;
  }

  std::vector<Adapter> by_number;
  AdapterTable table = {};
};

// Each of these appends one op to a program. ops.h describes their arguments.

void embed(Program& p, Address ids, const Weight& table, Address out) {
  p.add(p.device.kernels.embed, {At{ids}, table, At{out}});
}

void norm(Program& p, Address x, Address add, Address weight, Address bias, Address out, int width,
          float eps) {
  p.add(p.device.kernels.norm, {At{x}, At{add}, At{weight}, At{bias}, At{out}, width, eps});
}

void linear(Program& p, Address x, const Weight& weight, Address out, Address wanted, Address add) {
  p.add(p.device.kernels.linear, {At{x}, weight, At{out}, At{wanted}, At{add}});
}

void lora(Program& p, Address x, const Adapters& adapters, Address rows, Address adapter_of_row,
          Address out, Address wanted) {
  p.add(p.device.kernels.lora,
        {At{x}, adapters.table, At{rows}, At{adapter_of_row}, At{out}, At{wanted}});
}

void attention(Program& p, Address qkv, Address out, Address cache, Dtype dtype, Address positions,
               Address rows, Address block_tables, Address rope, Address q_norm, Address k_norm,
               int max_blocks, int block_size, int num_heads, int num_kv_heads, int head_dim,
               int padded_dim, int sliding_window, float scale, float eps, Address wanted) {
  p.add(
      p.device.kernels.attention,
      {At{qkv},  At{out},    At{cache},      dtype,      At{positions}, At{rows},  At{block_tables},
       At{rope}, At{q_norm}, At{k_norm},     max_blocks, block_size,    num_heads, num_kv_heads,
       head_dim, padded_dim, sliding_window, scale,      eps,           At{wanted}});
}

void sample(Program& p, Address logits, Address rows, Address positions, Address temperature,
            Address top_p, Address min_p, Address top_k, Address seed, Address out,
            int vocab_size) {
  p.add(p.device.kernels.sample, {At{logits}, At{rows}, At{positions}, At{temperature}, At{top_p},
                                  At{min_p}, At{top_k}, At{seed}, At{out}, vocab_size});
}

void run(const Program& p, int tokens) {
  if (tokens <= 0) return;
  for (const auto& step : p.steps) step(tokens);
}

}  // namespace
}  // namespace tailrace

NB_MODULE(_tailrace_cpu, m) {
  using namespace tailrace;
  using namespace nb::literals;
  nb::set_leak_warnings(false);
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : runnable()) names.push_back(kernels->name);
    return names;
  });
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::float32)
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("gelu", Activation::gelu)
      .value("swiglu", Activation::swiglu);
  nb::class_<Weight>(m, "Weight")
      .def("__init__", new_weight, "panels"_a, "bias"_a, "dtype"_a, "activation"_a, "bits"_a,
           "inputs"_a, "outputs"_a);
  nb::class_<Adapters>(m, "Adapters")
      .def(nb::init<>())
      .def("add", &Adapters::add, "number"_a, "a"_a, "b"_a);
  nb::class_<Device>(m, "Device")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("lanes", [](const Device& device) { return device.kernels.lanes; });
  nb::class_<Program>(m, "Program")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def("embed", embed, "ids"_a, "table"_a, "out"_a)
      .def("norm", norm, "x"_a, "add"_a, "weight"_a, "bias"_a, "out"_a, "width"_a, "eps"_a)
      .def("linear", linear, "x"_a, "weight"_a, "out"_a, "wanted"_a, "add"_a)
      .def("lora", lora, "x"_a, "adapters"_a, "rows"_a, "adapter_of_row"_a, "out"_a, "wanted"_a)
      .def("attention", attention, "qkv"_a, "out"_a, "cache"_a, "dtype"_a, "positions"_a, "rows"_a,
           "block_tables"_a, "rope"_a, "q_norm"_a, "k_norm"_a, "max_blocks"_a, "block_size"_a,
           "num_heads"_a, "num_kv_heads"_a, "head_dim"_a, "padded_dim"_a, "sliding_window"_a,
           "scale"_a, "eps"_a, "wanted"_a)
      .def("sample", sample, "logits"_a, "rows"_a, "positions"_a, "temperature"_a, "top_p"_a,
           "min_p"_a, "top_k"_a, "seed"_a, "out"_a, "vocab_size"_a)
      .def("run", run, nb::call_guard<nb::gil_scoped_release>());
}
