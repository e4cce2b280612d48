// The kernels' arguments as plain data, and the table that each instruction set fills in.
// tailrace_kernels/ops.py says what each op computes. Activations are row-major, a row per token.
#pragma once

#include <cstdint>

#include "pool.h"

namespace tailrace {

enum class Dtype { float32, float16, bfloat16 };
enum class Activation { none, gelu, swiglu };

// A matrix, stored as [panel][input][channel]. A panel is as many output channels as fill two SIMD
// vectors. For swiglu, the first vector holds gate channels and the second the matching up
// channels. In bfloat16 the two vectors are interleaved, so that a shift and a mask widen them to
// float32. quantized.h gives the layout of a quantized panel.
struct Weight {
  const void* panels;
  const float* bias;  // in panel order; may be null
  Dtype dtype;
  Activation activation;
  int bits;  // 8 or 4 if the matrix is quantized, else 0
  int inputs;
  int outputs;  // after the activation, so for swiglu half of the matrix's rows
};

struct Embed {
  const int32_t* ids;
  Weight table;
  float* out;
};

struct Norm {
  float* x;
  const float* add;  // first added to x, in place; may be null
  const float* weight;
  const float* bias;  // null for an RMSNorm
  float* out;
  int width;
  float eps;
};

// In Linear, Lora and Attention, the output of a token whose `wanted` is 0 may be left unwritten.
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

// Computes what Linear takes as `add`.
struct Lora {
  const float* x;
  AdapterTable table;
  const int32_t *rows, *adapter_of_row;
  float* out;
  const int32_t* wanted;  // may be null
};

// The cache is [block][KV head][keys, then values]. Keys are stored as [dim][slot], and values as
// [slot][dim]. Both have `padded_dim` dims.
struct Attention {
  float* qkv;
  float* out;
  void* cache;
  Dtype dtype;  // of the cache
  const int32_t *positions, *rows, *block_tables;
  const float *rope, *q_norm, *k_norm;  // each may be null
  int max_blocks, block_size, num_heads, num_kv_heads, head_dim, padded_dim;
  int sliding_window;  // 0 for none
  float scale, eps;
  const int32_t* wanted;  // may be null
};

struct Sample {
  const float* logits;
  const int32_t *rows, *positions;
  // These five are indexed by the token's entry in `rows`.
  const float *temperature, *top_p, *min_p;
  const int32_t* top_k;
  const int64_t* seed;
  int32_t* out;
  int vocab_size;
};

struct Kernels {
  const char* name;
  int lanes;  // the floats in one SIMD vector
  void (*embed)(Pool&, const Embed&, int tokens);
  void (*norm)(Pool&, const Norm&, int tokens);
  void (*linear)(Pool&, const Linear&, int tokens);
  void (*lora)(Pool&, const Lora&, int tokens);
  void (*attention)(Pool&, const Attention&, int tokens);
  void (*sample)(Pool&, const Sample&, int tokens);
};

}  // namespace tailrace
