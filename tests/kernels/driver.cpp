// Runs every kernel on fixed inputs and prints the results, so that builds for different CPUs can
// be compared. It needs no Python, so it also runs under an emulator.
#include <cstdio>
#include <vector>

#include "kernels.cpp"

using namespace tailrace;
using namespace tailrace::TAILRACE_ISA;

constexpr int kInputs = 128;
constexpr int kOutputs = 75;
constexpr int kPanels = 20;  // enough for twice kOutputs channels, even with the narrowest vectors

// A pseudo-random multiple of 1/64 between -2 and 2, which every float type holds exactly.
float number(unsigned a, unsigned b) { return int(mix(a * 7919ull + b) % 255) / 64.f - 127 / 64.f; }

std::vector<float> numbers(int count, int seed) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = number(seed, i);
  return values;
}

template <class T>
T narrow(float value) {
  T lanes[kLanes];
  store(lanes, splat(value));
  return lanes[0];
}

void print(const std::vector<float>& values) {
  for (float value : values) printf("%.7g\n", value);
}

// A pseudo-random matrix whose values do not depend on the vector width, in packed form.
struct Matrix {
  Matrix(Dtype dtype, Activation activation, int inputs = kInputs, int outputs = kOutputs)
      : weight{.panels = bytes,
               .dtype = dtype,
               .activation = activation,
               .inputs = inputs,
               .outputs = outputs,
               .alpha = 1.7f,
               .limit = 0.8f} {
    with_type(dtype, [&]<class T>(T) { fill<T>(); });
  }

  // The row of the matrix that a panel's channel holds.
  int row_of(int panel, int channel) const {
    if (!is_gated(weight)) return panel * kPanel + channel;
    return 2 * (panel * kLanes + channel % kLanes) + channel / kLanes;
  }

  template <class T>
  void fill() {
    const bool is_interleaved = weight.dtype == Dtype::bfloat16;
    for (int panel = 0; panel < kPanels; ++panel)
      for (int k = 0; k < weight.inputs; ++k)
        for (int c = 0; c < kPanel; ++c) {
          const int slot = is_interleaved ? c % kLanes * 2 + c / kLanes : c;
          const int index = (panel * weight.inputs + k) * kPanel + slot;
          const T value = narrow<T>(number(row_of(panel, c), k) / 8);
          memcpy(bytes + index * sizeof value, &value, sizeof value);
        }
  }

  alignas(kCacheLine) unsigned char bytes[kPanels * kInputs * kPanel * sizeof(float)] = {};
  Weight weight;
};

void run_linear(Pool& pool, Dtype dtype) {
  for (Activation activation : {Activation::swiglu, Activation::gelu, Activation::clamped_swiglu}) {
    const Matrix matrix(dtype, activation);
    for (int tokens : {1, 2, 3, 6, 9, 17}) {
      const std::vector<float> x = numbers(tokens * kInputs, tokens);
      std::vector<float> out(tokens * kOutputs);
      kernels.linear(pool, {.x = x.data(), .weight = matrix.weight, .out = out.data()}, tokens);
      print(out);
    }
  }
}

void run_embed(Pool& pool, Dtype dtype) {
  const Matrix table(dtype, Activation::none);
  const int32_t ids[] = {0, 37, 74};
  std::vector<float> out(3 * kInputs);
  kernels.embed(pool, {.ids = ids, .table = table.weight, .out = out.data()}, 3);
  print(out);
}

// Adapter 2 has rank 37, adapter 1 leaves the matrix alone, and adapter 3 is past the table's end.
void run_lora(Pool& pool, Dtype dtype, Activation activation) {
  constexpr int kTokens = 17;
  constexpr int kRank = 37;
  const int width = activation == Activation::swiglu ? 2 * kOutputs : kOutputs;
  const Matrix base(dtype, activation);
  const Matrix a(dtype, Activation::none, kInputs, kRank);
  const Matrix b(dtype, Activation::none, kRank, width);
  const Adapter adapters[] = {{}, {}, {a.weight, b.weight}};
  const int32_t adapter_of_row[] = {2, 0, 1, 3};
  const int32_t rows[kTokens] = {0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 2, 3, 0, 0, 0, 1, 1};
  const std::vector<float> x = numbers(kTokens * kInputs, 6);
  std::vector<float> update(kTokens * width);
  std::vector<float> out(kTokens * kOutputs);
  const Lora lora_op = {
      .x = x.data(),
      .table = {.adapters = adapters, .size = 3, .max_rank = kRank, .outputs = width},
      .rows = rows,
      .adapter_of_row = adapter_of_row,
      .out = update.data(),
  };
  kernels.lora(pool, lora_op, kTokens);
  const Linear linear_op = {
      .x = x.data(), .weight = base.weight, .out = out.data(), .add = update.data()};
  kernels.linear(pool, linear_op, kTokens);
  print(update);
  print(out);
}

// A prefill, and then one decode.
void run_attention(Pool& pool, Dtype dtype, int sliding_window, int latent_dim) {
  constexpr int kTokens = 90;
  constexpr int kDim = 72;
  constexpr int kPaddedDim = 80;
  const int32_t block_table[] = {4, 0, 5, 2, 1, 3};
  const std::vector<int32_t> rows(kTokens);
  std::vector<int32_t> positions(kTokens);
  for (int i = 0; i < kTokens; ++i) positions[i] = i;
  const std::vector<float> rope = numbers(kTokens * kDim, 1);
  const std::vector<float> norm_weight = numbers(kDim, 2);
  std::vector<float> cache(6 * 2 * 16 * kPaddedDim);
  for (auto [start, count] : {std::pair{0, kTokens - 1}, {kTokens - 1, 1}}) {
    std::vector<float> qkv = numbers(count * 5 * kDim, 3);
    std::vector<float> out(count * 3 * (latent_dim ? latent_dim : kDim));
    const Attention op = {
        .q = {qkv.data(), 5 * kDim},
        .k = {qkv.data() + 3 * kDim, 5 * kDim},
        .v = {latent_dim ? nullptr : qkv.data() + 4 * kDim, 5 * kDim},
        .out = out.data(),
        .cache = cache.data(),
        .block_stride = 2 * 16 * kPaddedDim,
        .dtype = dtype,
        .positions = &positions[start],
        .rows = rows.data(),
        .block_tables = block_table,
        .rope = rope.data(),
        .q_norm = norm_weight.data(),
        .k_norm = norm_weight.data(),
        .sinks = sliding_window ? norm_weight.data() : nullptr,
        .max_blocks = 6,
        .block_size = 16,
        .num_heads = 3,
        .num_kv_heads = 1,
        .head_dim = kDim,
        .padded_dim = kPaddedDim,
        .latent_dim = latent_dim,
        .num_angles = (kDim - latent_dim) / 2,
        .rope_dim = kDim - latent_dim,
        .sliding_window = sliding_window,
        .scale = 0.02f,
        .eps = 1e-6f,
        .soft_cap = sliding_window ? 2.f : 0.f,
    };
    kernels.attention(pool, op, count);
    print(out);
  }
}

// The three experts differ only in their activations.
void run_experts(Pool& pool) {
  constexpr int kTokens = 9;
  const Matrix up[] = {{Dtype::bfloat16, Activation::swiglu},
                       {Dtype::bfloat16, Activation::geglu},
                       {Dtype::bfloat16, Activation::relu2}};
  const Matrix down(Dtype::bfloat16, Activation::none, kOutputs, kOutputs);
  const Weight ups[] = {up[0].weight, up[1].weight, up[2].weight};
  const Weight downs[] = {down.weight, down.weight, down.weight};
  const std::vector<float> x = numbers(kTokens * kInputs, 7);
  std::vector<float> out(kTokens * kOutputs);
  for (bool uses_sigmoid : {false, true}) {
    const Routing routing = {.num_experts = 3,
                             .top_k = 2,
                             .num_groups = 1,
                             .top_groups = 1,
                             .uses_sigmoid = uses_sigmoid,
                             .renormalizes = true};
    kernels.experts(pool, {x.data(), x.data(), routing, ups, downs, out.data()}, kTokens);
    print(out);
  }
}

// A convolution feeds a recurrence, in two chunks.
void run_recurrent(Pool& pool, bool is_delta) {
  constexpr int kTokens = 6;
  constexpr int kKeyDim = 21;
  constexpr int kValueDim = 37;
  constexpr int kChannels = 2 * kKeyDim + 2 * kValueDim;
  const int32_t rows[kTokens] = {};
  const int32_t positions[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const float decay_rates[] = {0.1f, 0.7f};
  const std::vector<float> weight = numbers(3 * kChannels, 8);
  std::vector<float> conv_state(2 * kChannels);
  std::vector<float> state(2 * kKeyDim * 64);
  for (int start : {0, kTokens}) {
    std::vector<float> x = numbers(kTokens * kChannels, start);
    std::vector<float> qkv(kTokens * kChannels);
    std::vector<float> out(kTokens * 2 * kValueDim);
    const Sequences batch = {.positions = positions + start, .rows = rows};
    const Conv conv_op = {
        .x = {x.data(), kChannels},
        .states = {conv_state.data(), 0},
        .batch = batch,
        .weight = weight.data(),
        .out = qkv.data(),
        .channels = kChannels,
        .kernel_size = 3,
        .has_silu = true,
    };
    kernels.conv(pool, conv_op, kTokens);
    const Recurrence recurrence_op = {
        .q = {qkv.data(), kChannels},
        .k = {qkv.data() + kKeyDim, kChannels},
        .v = {qkv.data() + 2 * kKeyDim, kChannels},
        .dt = {x.data(), kChannels},
        .beta = {is_delta ? x.data() + 2 : nullptr, kChannels},
        .states = {state.data(), 0},
        .batch = batch,
        .decay_rates = decay_rates,
        .dt_bias = weight.data(),
        .skip = is_delta ? nullptr : weight.data(),
        .out = out.data(),
        .num_heads = 2,
        .num_key_heads = 1,
        .key_dim = kKeyDim,
        .value_dim = kValueDim,
        .min_dt = 0.1f,
        .max_dt = 2,
    };
    kernels.recurrence(pool, recurrence_op, kTokens);
    print(out);
  }
}

void run_pointwise(Pool& pool) {
  std::vector<float> x = numbers(2 * kOutputs, 9);
  std::vector<float> out(kOutputs);
  for (Formula formula : {Formula::product, Formula::sigmoid_gate, Formula::silu_gate,
                          Formula::scaled_sum, Formula::soft_cap}) {
    const Strided y = {x.data() + kOutputs, 0};
    kernels.pointwise(pool, {formula, {x.data(), 0}, y, out.data(), kOutputs, kOutputs, 0.7f}, 1);
    print(out);
  }
}

// The norm's output serves as logits.
void run_norm_and_sample(Pool& pool) {
  constexpr int kWidth = 301;
  std::vector<float> x = numbers(3 * kWidth, 4);
  const std::vector<float> other = numbers(3 * kWidth, 5);
  std::vector<float> logits(3 * kWidth);
  const Norm norm_op = {
      .x = {x.data(), kWidth},
      .add = other.data(),
      .weight = other.data(),
      .bias = other.data(),
      .out = logits.data(),
      .width = kWidth,
      .group_size = kWidth,
      .eps = 1e-5f,
  };
  kernels.norm(pool, norm_op, 3);
  print(logits);

  const int32_t rows[] = {0, 1, 2};
  const float temperature[] = {0, 1, 2};
  const float top_p[] = {1, 0.9f, 1};
  const float min_p[] = {0, 0, 0.01f};
  const int32_t top_k[] = {0, 0, 40};
  const int64_t seeds[] = {1, 2, -3};
  int32_t tokens[3];
  const Sample sample_op = {
      .logits = logits.data(),
      .rows = rows,
      .positions = rows,
      .temperature = temperature,
      .top_p = top_p,
      .min_p = min_p,
      .top_k = top_k,
      .seed = seeds,
      .out = tokens,
      .vocab_size = kWidth,
  };
  kernels.sample(pool, sample_op, 3);
  print({tokens, tokens + 3});
}

int main() {
  Pool pool(2);
  for (Dtype dtype : {Dtype::float32, Dtype::float16, Dtype::bfloat16}) {
    run_linear(pool, dtype);
    run_embed(pool, dtype);
    for (Activation activation : {Activation::swiglu, Activation::gelu})
      run_lora(pool, dtype, activation);
    for (int sliding_window : {0, 37}) run_attention(pool, dtype, sliding_window, 0);
    run_attention(pool, dtype, 0, 50);
  }
  run_experts(pool);
  for (bool is_delta : {false, true}) run_recurrent(pool, is_delta);
  run_pointwise(pool);
  run_norm_and_sample(pool);
}
