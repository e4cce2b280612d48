// Runs every kernel on fixed numbers and prints the results, which no instruction set may change.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "kernels.cpp"

using namespace tailrace;
using namespace tailrace::TAILRACE_ISA;

// A multiple of 1/64 from -2 to 2, which every type holds exactly.
float number(unsigned a, unsigned b) { return int(mix(a * 7919ull + b) % 255) / 64.f - 127 / 64.f; }

std::vector<float> numbers(int count, int seed) {
  std::vector<float> made(count);
  for (int i = 0; i < count; ++i) made[i] = number(seed, i);
  return made;
}

template <class T>
T narrow(float value) {
  T lanes[kLanes];
  store(lanes, splat(value));
  return lanes[0];
}

void show(const std::vector<float>& values) {
  for (float value : values) printf("%.7g\n", value);
}

constexpr int kInputs = 128, kOutputs = 75, kPanels = 20;
alignas(64) unsigned char packed[kPanels * kInputs * kPanel * 4];

// The matrix's row that a panel's channel holds.
int row_of(int panel, int channel, bool gated) {
  return gated ? 2 * (panel * kLanes + channel % kLanes) + channel / kLanes : panel * kPanel + channel;
}

template <class T>
void pack(Dtype dtype, bool gated) {
  for (int p = 0; p < kPanels; ++p)
    for (int k = 0; k < kInputs; ++k)
      for (int c = 0; c < kPanel; ++c) {
        const int at = dtype == Dtype::bfloat16 ? c % kLanes * 2 + c / kLanes : c;
        const T value = narrow<T>(number(row_of(p, c, gated), k) / 8);
        memcpy(packed + ((p * kInputs + k) * kPanel + at) * sizeof value, &value, sizeof value);
      }
}

void pack_quantized(int bits, bool gated) {
  const int group = bits == 8 ? kGroup<8> : kGroup<4>, pairs = 8 / bits;
  uint16_t* at = static_cast<uint16_t*>(memset(packed, 0, sizeof packed));
  for (int p = 0; p < kPanels; ++p)
    for (int g = 0; g < kInputs / group; ++g, at += kPanel * (1 + group / 2 / pairs))
      for (int c = 0; c < kPanel; ++c) {
        const int row = row_of(p, c, gated), lane = c % kLanes, vector = c / kLanes;
        at[lane * 2 + vector] = narrow<Bfloat>(number(row, g) / (4 << bits)).bits;
        for (int k = 0; k < group; ++k) {
          const int value = mix(row * 1000 + g * group + k) % (1 << bits), pair = k / 2;
          at[(1 + pair / pairs) * kPanel + lane * 2 + k % 2] |= value << (pair % pairs * 2 + vector) * bits;
        }
      }
}

void products(Pool& pool, Dtype dtype, int bits) {
  for (Activation activation : {Activation::swiglu, Activation::gelu}) {
    const bool gated = activation == Activation::swiglu;
    if (bits) pack_quantized(bits, gated);
    else with_type(dtype, [&]<class T>(T) { pack<T>(dtype, gated); });
    const Weight weight = {packed, nullptr, dtype, activation, bits, kInputs, kOutputs};
    for (int tokens : {1, 2, 3, 6, 9, 17}) {
      std::vector<float> x = numbers(tokens * kInputs, tokens), out(tokens * kOutputs);
      kernels.linear(pool, {x.data(), weight, out.data()}, tokens);
      show(out);
    }
    if (bits || gated) continue;
    const int32_t ids[] = {0, 37, 74};
    std::vector<float> out(3 * kInputs);
    kernels.embed(pool, {ids, weight, out.data()}, 3);
    show(out);
  }
}

// Adapter 2 has rank 37, adapter 1 leaves the matrix alone, and 3 is past the table's end.
void adapted_products(Pool& pool) {
  constexpr int kTokens = 17, kRank = 37;
  alignas(64) static float a[kPanels * kInputs * kPanel], b[2 * kPanels * kRank * kPanel];
  for (int p = 0; p < kPanels; ++p)
    for (int c = 0; c < kPanel; ++c) {
      for (int k = 0; k < kInputs; ++k) a[(p * kInputs + k) * kPanel + c] = number(p * kPanel + c, k + 500) / 8;
      for (int k = 0; k < kRank; ++k) b[(p * kRank + k) * kPanel + c] = number(p * kPanel + c, k + 900) / 8;
    }
  const int32_t adapter_of_row[] = {2, 0, 1, 3};
  const int32_t rows[kTokens] = {0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 2, 3, 0, 0, 0, 1, 1};
  for (Activation activation : {Activation::swiglu, Activation::gelu}) {
    const bool gated = activation == Activation::swiglu;
    const int width = gated ? 2 * kOutputs : kOutputs;
    Adapter adapters[3] = {};
    adapters[2].a = {a, nullptr, Dtype::float32, Activation::none, 0, kInputs, kRank};
    adapters[2].b = {b, nullptr, Dtype::float32, Activation::none, 0, kRank, width};
    std::vector<float> x = numbers(kTokens * kInputs, 6), add(kTokens * width), out(kTokens * kOutputs);
    kernels.lora(pool, {x.data(), {adapters, 3, kRank, width}, rows, adapter_of_row, add.data()}, kTokens);
    pack<float>(Dtype::float32, gated);
    const Weight weight = {packed, nullptr, Dtype::float32, activation, 0, kInputs, kOutputs};
    kernels.linear(pool, {x.data(), weight, out.data(), nullptr, add.data()}, kTokens);
    show(add);
    show(out);
  }
}

void attend(Pool& pool, Dtype dtype, int window) {
  constexpr int kTokens = 90, kDim = 72, kPadded = 80;
  const int32_t table[] = {4, 0, 5, 2, 1, 3};
  std::vector<int32_t> positions(kTokens), rows(kTokens);
  for (int i = 0; i < kTokens; ++i) positions[i] = i;
  std::vector<float> cache(6 * 2 * 16 * kPadded), rope = numbers(kTokens * kDim, 1), weights = numbers(kDim, 2);
  for (auto [start, count] : {std::pair{0, kTokens - 1}, {kTokens - 1, 1}}) {
    std::vector<float> qkv = numbers(count * 5 * kDim, 3), out(count * 3 * kDim);
    kernels.attention(pool,
                      {qkv.data(), out.data(), cache.data(), dtype, &positions[start], rows.data(), table,
                       rope.data(), weights.data(), weights.data(), 6, 16, 3, 1, kDim, kPadded, window, 0.02f, 1e-6f},
                      count);
    show(out);
  }
}

int main() {
  Pool pool(2);
  for (Dtype dtype : {Dtype::float32, Dtype::float16, Dtype::bfloat16}) {
    products(pool, dtype, 0);
    for (int window : {0, 37}) attend(pool, dtype, window);
  }
  for (int bits : {8, 4}) products(pool, Dtype::float32, bits);
  adapted_products(pool);

  std::vector<float> x = numbers(3 * 301, 4), add = numbers(3 * 301, 5), out(3 * 301);
  kernels.norm(pool, {x.data(), add.data(), add.data(), add.data(), out.data(), 301, 1e-5f}, 3);
  show(out);
  const int32_t rows[] = {0, 1, 2}, top_k[] = {0, 0, 40};
  const float temperature[] = {0, 1, 2}, top_p[] = {1, 0.9f, 1}, min_p[] = {0, 0, 0.01f};
  const int64_t seeds[] = {1, 2, -3};
  int32_t drawn[3];
  kernels.sample(pool, {out.data(), rows, rows, temperature, top_p, min_p, top_k, seeds, drawn, 301}, 3);
  show({drawn, drawn + 3});
}
