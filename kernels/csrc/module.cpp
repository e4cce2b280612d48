// The Python binding. Tensors arrive as addresses; the caller keeps them alive and checks shapes.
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

#define DECLARE_ISA(name) \
  namespace name {        \
  extern const Kernels kernels; \
  }
DECLARE_ISA(portable)
DECLARE_ISA(neon)
DECLARE_ISA(avx2)
DECLARE_ISA(avx512)

namespace {

// What this CPU can run, best first.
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

using Address = uintptr_t;

// Becomes whichever pointer the field that it initialises has.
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

void embed(Program& p, Address ids, const Weight& table, Address out) {
  p.add(p.device.kernels.embed, {At{ids}, table, At{out}});
}

void norm(Program& p, Address x, Address add, Address weight, Address bias, int width, float eps,
          Address out) {
  p.add(p.device.kernels.norm, {At{x}, At{add}, At{weight}, At{bias}, At{out}, width, eps});
}

void linear(Program& p, Address x, const Weight& weight, Address add, Address wanted, Address out) {
  p.add(p.device.kernels.linear, {At{x}, weight, At{out}, At{wanted}, At{add}});
}

// Owns the array that an AdapterTable points to. It must not grow once a program uses it.
struct Adapters {
  void add(int number, const Weight& a, const Weight& b) {
    if (number >= int(by_number.size())) by_number.resize(number + 1);
    by_number[number] = {a, b};
    table = {by_number.data(), int(by_number.size()), std::max(table.max_rank, a.outputs), b.outputs};
  }

  std::vector<Adapter> by_number;
  AdapterTable table = {};
};

void lora(Program& p, Address x, const Adapters& adapters, Address rows, Address adapter_of_row,
          Address wanted, Address out) {
  p.add(p.device.kernels.lora,
        {At{x}, adapters.table, At{rows}, At{adapter_of_row}, At{out}, At{wanted}});
}

void append_owned(Program& p, Address x, Address low, Address owners, Address rows, Address adapters,
                  int width, int rank, Address out) {
  p.add(p.device.kernels.append_owned,
        {At{x}, At{low}, At{owners}, At{rows}, At{adapters}, At{out}, width, rank});
}

void attention(Program& p, Address qkv, Address cache, Dtype dtype, Address positions, Address rows,
               Address block_tables, Address rope, Address q_norm, Address k_norm, int max_blocks,
               int block_size, int heads, int kv_heads, int head_dim, int padded_dim, int window,
               float scale, float eps, Address wanted, Address out) {
  p.add(p.device.kernels.attention,
        {At{qkv}, At{out}, At{cache}, dtype, At{positions}, At{rows}, At{block_tables}, At{rope},
         At{q_norm}, At{k_norm}, max_blocks, block_size, heads, kv_heads, head_dim, padded_dim,
         window, scale, eps, At{wanted}});
}

void sample(Program& p, Address logits, Address rows, Address positions, Address temperature,
            Address top_p, Address min_p, Address top_k, Address seed, int vocab, Address out) {
  p.add(p.device.kernels.sample, {At{logits}, At{rows}, At{positions}, At{temperature}, At{top_p},
                                  At{min_p}, At{top_k}, At{seed}, At{out}, vocab});
}

void run(const Program& p, int tokens) {
  if (tokens > 0)
    for (const auto& step : p.steps) step(tokens);
}

}  // namespace
}  // namespace tailrace

NB_MODULE(_tailrace_cpu, m) {
  using namespace tailrace;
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
  nb::class_<Weight>(m, "Weight").def("__init__", new_weight);
  nb::class_<Adapters>(m, "Adapters").def(nb::init<>()).def("add", &Adapters::add);
  nb::class_<Device>(m, "Device")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("lanes", [](const Device& device) { return device.kernels.lanes; });
  nb::class_<Program>(m, "Program")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def("embed", embed)
      .def("norm", norm)
      .def("linear", linear)
      .def("lora", lora)
      .def("append_owned", append_owned)
      .def("attention", attention)
      .def("sample", sample)
      .def("run", run, nb::call_guard<nb::gil_scoped_release>());
}
