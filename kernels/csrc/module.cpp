// The Python binding. Tensors arrive as raw addresses, so the caller must check their shapes and
// dtypes, and keep them alive for as long as the program that uses them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "instruction_sets.h"
#include "ops.h"

namespace nb = nanobind;

namespace tailrace {

namespace {

// One instruction set's kernels, and the threads that run them.
struct Device {
  Device(const std::string& isa, int threads) : Device(instruction_set_named(isa), threads) {}
  Device(const InstructionSet& isa, int threads)
      : kernels(isa.kernels), quantized_kernels(isa.quantized_kernels), pool(threads) {}
  const Kernels& kernels;
  const QuantizedKernels& quantized_kernels;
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

using View = std::pair<Address, long>;  // an address, and the stride of its rows

Strided strided(const View& view) { return {At{view.first}, view.second}; }

// Matrices of one shape, one for each expert or for each head. Or the parts of one matrix.
struct Stack {
  std::vector<Weight> weights;
};

void new_quantization(Quantization* self, const Device& device, Kind kind, Multipliers multipliers,
                      Offsets offsets, int group_size, int block_size, int depth, long panel_bytes,
                      float zero, Address input_order, Address input_scales) {
  new (self) Quantization{&device.quantized_kernels, kind, multipliers, offsets, group_size,
                          block_size, depth, panel_bytes, zero, At{input_order}, At{input_scales}};
}

void new_weight(Weight* self, Address panels, Address bias, Dtype dtype, Activation activation,
                int inputs, int outputs, float alpha, float limit,
                const Quantization* quantization, const Stack* parts) {
  new (self) Weight{At{panels}, At{bias}, dtype, activation,  inputs,
                    outputs,    alpha,    limit, quantization};
  if (!parts) return;
  self->parts = parts->weights.data();
  self->num_parts = int(parts->weights.size());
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

void norm(Program& p, View x, Address add, Address weight, Address bias, Address out, int width,
          int group_size, float eps) {
  p.add(p.device.kernels.norm,
        {strided(x), At{add}, At{weight}, At{bias}, At{out}, width, group_size, eps});
}

void pointwise(Program& p, Formula formula, View x, View y, Address out, int width, int y_width,
               float constant) {
  p.add(p.device.kernels.pointwise,
        {formula, strided(x), strided(y), At{out}, width, y_width, constant});
}

void linear(Program& p, Address x, const Weight& weight, Address out, Address wanted, Address add) {
  p.add(p.device.kernels.linear, {At{x}, weight, At{out}, At{wanted}, At{add}});
}

void linear_per_head(Program& p, Address x, const Stack& stack, Address out) {
  p.add(p.device.kernels.linear_per_head,
        {At{x}, stack.weights.data(), int(stack.weights.size()), At{out}});
}

void experts(Program& p, Address x, Address router_logits, const Stack& up, const Stack& down,
             int top_k, int num_groups, int top_groups, bool uses_sigmoid, bool renormalizes,
             Address bias, Address scales, Address out, Address wanted) {
  const int num_experts = int(up.weights.size());
  const Routing routing = {num_experts,  top_k,        num_groups, top_groups,
                           uses_sigmoid, renormalizes, At{bias},   At{scales}};
  p.add(p.device.kernels.experts, {At{x}, At{router_logits}, routing, up.weights.data(),
                                   down.weights.data(), At{out}, At{wanted}});
}

void lora(Program& p, Address x, const Adapters& adapters, Address rows, Address adapter_of_row,
          Address out, Address wanted) {
  p.add(p.device.kernels.lora,
        {At{x}, adapters.table, At{rows}, At{adapter_of_row}, At{out}, At{wanted}});
}

void attention(Program& p, View q, View k, View v, Address out, Address cache, long block_stride,
               Dtype dtype, Address positions, Address rows, Address block_tables, Address rope,
               Address q_norm, Address k_norm, Address v_norm, Address sinks, int max_blocks,
               int block_size, int num_heads, int num_kv_heads, int head_dim, int padded_dim,
               int latent_dim, int num_angles, int rope_dim, int sliding_window, float scale,
               float eps, float soft_cap, Address wanted, Address rope_axes, Address rope_offsets,
               Address num_ahead, Address num_behind) {
  p.add(p.device.kernels.attention,
        {strided(q),   strided(k),     strided(v),    At{out},    At{cache},
         block_stride, dtype,          At{positions}, At{rows},   At{block_tables},
         At{rope},     At{q_norm},     At{k_norm},    At{v_norm}, At{sinks},
         max_blocks,   block_size,     num_heads,     num_kv_heads, head_dim,
         padded_dim,   latent_dim,     num_angles,    rope_dim,   sliding_window,
         scale,        eps,            soft_cap,      At{wanted}, At{rope_axes},
         At{rope_offsets}, At{num_ahead}, At{num_behind}});
}

void conv(Program& p, View x, View states, Address positions, Address rows, Address tentative,
          Address weight, Address bias, Address out, int channels, int kernel_size, bool has_silu) {
  const Sequences batch = {At{positions}, At{rows}, At{tentative}};
  p.add(p.device.kernels.conv, {strided(x), strided(states), batch, At{weight}, At{bias}, At{out},
                                channels, kernel_size, has_silu});
}

void recurrence(Program& p, View q, View k, View v, View dt, View beta, View states,
                Address positions, Address rows, Address tentative, Address decay_rates,
                Address dt_bias, Address skip, Address out, int num_heads, int num_key_heads,
                int key_dim, int value_dim, float min_dt, float max_dt) {
  const Sequences batch = {At{positions}, At{rows}, At{tentative}};
  p.add(p.device.kernels.recurrence,
        {strided(q), strided(k), strided(v), strided(dt), strided(beta), strided(states), batch,
         At{decay_rates}, At{dt_bias}, At{skip}, At{out}, num_heads, num_key_heads, key_dim,
         value_dim, min_dt, max_dt});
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
    for (const InstructionSet& isa : runnable_instruction_sets()) names.push_back(isa.name);
    return names;
  });
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::float32)
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("gelu", Activation::gelu)
      .value("relu2", Activation::relu2)
      .value("swiglu", Activation::swiglu)
      .value("geglu", Activation::geglu)
      .value("clamped_swiglu", Activation::clamped_swiglu);
  nb::enum_<Formula>(m, "Formula")
      .value("product", Formula::product)
      .value("sigmoid_gate", Formula::sigmoid_gate)
      .value("silu_gate", Formula::silu_gate)
      .value("scaled_sum", Formula::scaled_sum)
      .value("soft_cap", Formula::soft_cap);
  nb::enum_<Kind>(m, "Kind")
      .value("int4", Kind::int4)
      .value("int5", Kind::int5)
      .value("int6", Kind::int6)
      .value("int8", Kind::int8)
      .value("fp4", Kind::fp4)
      .value("iq4", Kind::iq4)
      .value("fp8", Kind::fp8);
  nb::enum_<Multipliers>(m, "Multipliers")
      .value("none", Multipliers::none)
      .value("int8", Multipliers::int8)
      .value("fp8", Multipliers::fp8);
  nb::enum_<Offsets>(m, "Offsets")
      .value("none", Offsets::none)
      .value("zeros", Offsets::zeros)
      .value("mins", Offsets::mins);
  nb::class_<Quantization>(m, "Quantization")
      .def("__init__", new_quantization, "device"_a, "kind"_a, "multipliers"_a, "offsets"_a,
           "group_size"_a, "block_size"_a, "depth"_a, "panel_bytes"_a, "zero"_a, "input_order"_a,
           "input_scales"_a);
  nb::class_<Weight>(m, "Weight")
      .def("__init__", new_weight, "panels"_a, "bias"_a, "dtype"_a, "activation"_a, "inputs"_a,
           "outputs"_a, "alpha"_a, "limit"_a, "quantization"_a.none(), "parts"_a.none());
  nb::class_<Stack>(m, "Stack").def(nb::init<std::vector<Weight>>());
  nb::class_<Adapters>(m, "Adapters")
      .def(nb::init<>())
      .def("add", &Adapters::add, "number"_a, "a"_a, "b"_a);
  nb::class_<Device>(m, "Device")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("lanes", [](const Device& device) { return device.kernels.lanes; });
  nb::class_<Program>(m, "Program")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def("embed", embed, "ids"_a, "table"_a, "out"_a)
      .def("norm", norm, "x"_a, "add"_a, "weight"_a, "bias"_a, "out"_a, "width"_a,
           "group_size"_a, "eps"_a)
      .def("pointwise", pointwise, "formula"_a, "x"_a, "y"_a, "out"_a, "width"_a, "y_width"_a,
           "constant"_a)
      .def("linear", linear, "x"_a, "weight"_a, "out"_a, "wanted"_a, "add"_a)
      .def("linear_per_head", linear_per_head, "x"_a, "stack"_a, "out"_a)
      .def("experts", experts, "x"_a, "router_logits"_a, "up"_a, "down"_a, "top_k"_a,
           "num_groups"_a, "top_groups"_a, "uses_sigmoid"_a, "renormalizes"_a, "bias"_a,
           "scales"_a, "out"_a, "wanted"_a)
      .def("lora", lora, "x"_a, "adapters"_a, "rows"_a, "adapter_of_row"_a, "out"_a, "wanted"_a)
      .def("attention", attention, "q"_a, "k"_a, "v"_a, "out"_a, "cache"_a, "block_stride"_a,
           "dtype"_a, "positions"_a, "rows"_a, "block_tables"_a, "rope"_a, "q_norm"_a, "k_norm"_a,
           "v_norm"_a, "sinks"_a, "max_blocks"_a, "block_size"_a, "num_heads"_a, "num_kv_heads"_a,
           "head_dim"_a, "padded_dim"_a, "latent_dim"_a, "num_angles"_a, "rope_dim"_a,
           "sliding_window"_a, "scale"_a, "eps"_a, "soft_cap"_a, "wanted"_a, "rope_axes"_a,
           "rope_offsets"_a, "num_ahead"_a, "num_behind"_a)
      .def("conv", conv, "x"_a, "states"_a, "positions"_a, "rows"_a, "tentative"_a, "weight"_a,
           "bias"_a, "out"_a, "channels"_a, "kernel_size"_a, "has_silu"_a)
      .def("recurrence", recurrence, "q"_a, "k"_a, "v"_a, "dt"_a, "beta"_a, "states"_a,
           "positions"_a, "rows"_a, "tentative"_a, "decay_rates"_a, "dt_bias"_a, "skip"_a, "out"_a,
           "num_heads"_a, "num_key_heads"_a, "key_dim"_a, "value_dim"_a, "min_dt"_a, "max_dt"_a)
      .def("sample", sample, "logits"_a, "rows"_a, "positions"_a, "temperature"_a, "top_p"_a,
           "min_p"_a, "top_k"_a, "seed"_a, "out"_a, "vocab_size"_a)
      .def("run", run, nb::call_guard<nb::gil_scoped_release>());
}
