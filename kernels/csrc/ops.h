// The kernels' arguments as plain data, and the table that each instruction set fills in.
#pragma once

#include <cstdint>

#include "pool.h"

namespace tailrace {

enum class Dtype { float32, float16, bfloat16 };
enum class Activation { none, gelu, swiglu };

// Panels of two vectors of output channels, as [panel][input][channel]. In bfloat16 the two vectors
// are interleaved, so that a shift and a mask widen them. For swiglu they are gate and up.
// quantized.h gives the layout of a panel of integers.
struct Weight {
  const void* panels;
  const float* bias;  // in panel order; may be null
  Dtype dtype;
  Activation activation;
  int bits;  // 8 or 4 if it is quantized, else 0
  int inputs, outputs;
};

struct Embed {
  const int32_t* ids;
  Weight table;
  float* out;
};

struct Norm {
  float* x;
  const float* add;  // may be null
  const float *weight, *bias;  // a LayerNorm with a bias, an RMSNorm without
  float* out;
  int width;
  float eps;
};

// Here and in Attention, the output of a token whose `wanted` is 0 may be left as it was.
struct Linear {
  const float* x;
  Weight weight;
  float* out;
  const int32_t* wanted;  // may be null
  const float* add;       // [token][matrix row], added before the activation; may be null
};

// One adapter's update B A of one matrix. Both are unquantized and have no bias or activation.
struct Adapter {
  Weight a, b;  // their panels are null if the adapter leaves the matrix alone
};

struct AdapterTable {
  const Adapter* adapters;  // indexed by the adapter's number
  int size, max_rank, outputs;
};

struct Lora {
  const float* x;
  AdapterTable table;
  const int32_t *rows, *adapter_of_row;
  float* out;
  const int32_t* wanted;  // may be null
};

struct AppendOwned {
  const float *x, *low;
  const int32_t *owners, *rows, *adapters;
  float* out;
  int width, rank;
};

// The cache is [block][kv head][K as [dim][slot], V as [slot][dim]], dims padded to `padded_dim`.
struct Attention {
  float* qkv;
  float* out;
  void* cache;
  Dtype dtype;
  const int32_t *positions, *rows, *block_tables;
  const float *rope, *q_norm, *k_norm;  // each may be null
  int max_blocks, block_size, heads, kv_heads, head_dim, padded_dim, window;
  float scale, eps;
  const int32_t* wanted;  // may be null
};

struct Sample {
  const float* logits;
  const int32_t *rows, *positions;
  const float *temperature, *top_p, *min_p;  // these and the next two are indexed by `rows`
  const int32_t* top_k;
  const int64_t* seed;
  int32_t* out;
  int vocab;
};

struct Kernels {
  const char* name;
  int lanes;
  void (*embed)(Pool&, const Embed&, int tokens);
  void (*norm)(Pool&, const Norm&, int tokens);
  void (*linear)(Pool&, const Linear&, int tokens);
  void (*lora)(Pool&, const Lora&, int tokens);
  void (*append_owned)(Pool&, const AppendOwned&, int tokens);
  void (*attention)(Pool&, const Attention&, int tokens);
  void (*sample)(Pool&, const Sample&, int tokens);
};

}  // namespace tailrace
