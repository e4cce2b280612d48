// The kernels' arguments as plain data, and the table that each instruction set fills in.
// tailrace_kernels/ops.py says what each op computes. Activations are row-major, a row per token.
#pragma once

#include <cstdint>

#include "pool.h"

namespace tailrace {

enum class Dtype { float32, float16, bfloat16 };
enum class Activation { none, gelu, relu2, swiglu, geglu, clamped_swiglu };

// A matrix that may be some of the columns of a wider one.
struct Strided {
  float* data;
  long stride;
};

struct Quantization;

// A matrix, stored as [panel][input][channel]. A panel is as many output channels as fill two SIMD
// vectors. With a gated activation, the first vector holds gate channels and the second the
// matching up channels. In bfloat16 the two vectors are interleaved, so that a shift and a mask
// widen them to float32. quantized/codes.h gives the layout of a quantized panel.
struct Weight {
  const void* panels;
  const float* bias;  // in panel order; may be null
  Dtype dtype;
  Activation activation;
  int inputs;
  int outputs;         // after the activation, so with a gated one half of the matrix's rows
  float alpha, limit;  // of clamped_swiglu
  const Quantization* quantization;  // null for a plain matrix
  // A matrix whose rows have several formats has no panels, but a part for each run of rows. A part
  // has no bias or activation.
  const Weight* parts;
  int num_parts;
};

struct Embed {
  const int32_t* ids;
  Weight table;
  float* out;
};

struct Norm {
  Strided x;
  const float* add;  // first added to x, in place; may be null
  const float* weight;
  const float* bias;  // null for an RMSNorm
  float* out;
  int width, group_size;
  float eps;
};

// With y and x as below, these compute x y, x sigmoid(y), x silu(y), (x + y) c and c tanh(x / c).
enum class Formula { product, sigmoid_gate, silu_gate, scaled_sum, soft_cap };

struct Pointwise {
  Formula formula;
  Strided x, y;  // y's data may be null, which stands for 0
  float* out;
  int width, y_width;  // a y of width 1 applies to all of x's columns
  float constant;
};

// In any op with a `wanted`, the output of a token whose `wanted` is 0 may be left unwritten.
struct Linear {
  const float* x;
  Weight weight;
  float* out;
  const int32_t* wanted;  // may be null
  const float* add;       // [token][matrix row], added before the activation; may be null
  long out_stride;        // 0 if the rows of `out` are adjacent
};

// These are compiled apart from the other kernels, since more instruction sets have their own.
struct QuantizedKernels {
  void (*embed)(Pool&, const Embed&, int tokens);
  void (*linear)(Pool&, const Linear&, int tokens);
};

enum class Kind { int4, int5, int6, int8, fp4, iq4, fp8 };
enum class Multipliers { none, int8, fp8 };
enum class Offsets { none, zeros, mins };

// The fields are those of QuantizedWeight in tailrace_kernels/quantized_weight.py. The type of a
// block's scale and offset is the Weight's `dtype`.
struct Quantization {
  const QuantizedKernels* kernels;
  Kind kind;
  Multipliers multipliers;
  Offsets offsets;
  int group_size, block_size, depth;
  long panel_bytes;
  float zero;
  const int32_t* input_order;  // may be null
  const float* input_scales;   // may be null
};

// Head h of `x` is multiplied by weights[h].
struct LinearPerHead {
  const float* x;
  const Weight* weights;
  int num_heads;
  float* out;
};

struct Routing {
  int num_experts, top_k, num_groups, top_groups;
  bool uses_sigmoid, renormalizes;
  const float *bias, *scales;  // for each expert; each may be null
};

struct Experts {
  const float *x, *router_logits;
  Routing routing;
  const Weight *up, *down;  // for each expert
  float* out;
  const int32_t* wanted;  // may be null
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
// [slot][dim]. Both have `padded_dim` dims. A latent cache holds only keys, stored as values are.
struct Attention {
  Strided q, k, v;  // k's data is null if the cache is only read, and v's if it is latent too
  float* out;
  void* cache;
  long block_stride;  // in elements
  Dtype dtype;        // of the cache
  const int32_t *positions, *rows, *block_tables;
  const float *rope, *q_norm, *k_norm, *v_norm, *sinks;  // each may be null
  int max_blocks, block_size, num_heads, num_kv_heads, head_dim, padded_dim;
  int latent_dim;           // 0 unless the cache is latent
  int num_angles, rope_dim;  // as in Rope of params.py
  int sliding_window;       // 0 for none
  float scale, eps;
  float soft_cap;         // 0 for none
  const int32_t* wanted;  // may be null
  const int32_t *rope_axes, *rope_offsets;  // both are null without mRoPE
  const int32_t *num_ahead, *num_behind;    // each may be null
};

// What a recurrent op needs to know of the batch.
struct Sequences {
  const int32_t *positions, *rows;
  const int32_t* tentative;  // may be null
};

// A request's state is its last kernel_size - 1 inputs, as [input][channel].
struct Conv {
  Strided x, states;
  Sequences batch;
  const float* weight;  // [tap][channel]
  const float* bias;    // may be null
  float* out;
  int channels, kernel_size;
  bool has_silu;
};

// A request's state is [head][strip][key dim][value dim within the strip]; see recurrence.h.
struct Recurrence {
  Strided q, k, v, dt, beta, states;  // beta's data is null for Mamba2
  Sequences batch;
  const float *decay_rates, *dt_bias;
  const float* skip;  // null for the delta rule
  float* out;
  int num_heads, num_key_heads, key_dim, value_dim;
  float min_dt, max_dt;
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
  int lanes;  // the floats in one SIMD vector
  void (*embed)(Pool&, const Embed&, int tokens);
  void (*norm)(Pool&, const Norm&, int tokens);
  void (*pointwise)(Pool&, const Pointwise&, int tokens);
  void (*linear)(Pool&, const Linear&, int tokens);
  void (*linear_per_head)(Pool&, const LinearPerHead&, int tokens);
  void (*experts)(Pool&, const Experts&, int tokens);
  void (*lora)(Pool&, const Lora&, int tokens);
  void (*attention)(Pool&, const Attention&, int tokens);
  void (*conv)(Pool&, const Conv&, int tokens);
  void (*recurrence)(Pool&, const Recurrence&, int tokens);
  void (*sample)(Pool&, const Sample&, int tokens);
};

}  // namespace tailrace
