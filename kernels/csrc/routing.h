// Chooses a token's experts, and the weight of each.
#pragma once

#include "vec.h"

namespace tailrace::TAILRACE_ISA {

// Sets `scores`, which become the weights, and `merits`, by which experts are chosen.
inline void score_experts(const Routing& routing, const float* logits, float* scores,
                          float* merits) {
  const int count = routing.num_experts;
  if (routing.uses_sigmoid) {
    for (int e = 0; e < count; e += kLanes)
      store_first(scores + e, sigmoid(load_first(logits + e, count - e)), count - e);
    for (int e = 0; e < count; ++e) merits[e] = scores[e] + (routing.bias ? routing.bias[e] : 0);
    return;
  }
  float top = logits[0];
  for (int e = 1; e < count; ++e) top = max(top, logits[e]);
  for (int e = 0; e < count; e += kLanes)
    store_first(scores + e, exp(load_first(logits + e, count - e) - top), count - e);
  float total = 0;
  for (int e = 0; e < count; ++e) total += scores[e];
  for (int e = 0; e < count; ++e) scores[e] /= total;
  memcpy(merits, logits, count * sizeof(float));
}

// Returns the index of the largest merit that is not taken, and takes it. The lowest index wins a
// tie. The result is in range even if the merits are NaN, as an unwanted token's may be.
inline int take_best(const float* merits, bool* taken, int count) {
  int best = -1;
  for (int i = 0; i < count; ++i)
    if (!taken[i] && (best < 0 || merits[i] > merits[best])) best = i;
  taken[best] = true;
  return best;
}

// Marks as taken the experts outside the best groups. A group's merit is that of its best two.
inline void rule_out_groups(const Routing& routing, const float* merits, bool* taken,
                            float* group_merits, bool* is_chosen) {
  const int size = routing.num_experts / routing.num_groups;
  for (int g = 0; g < routing.num_groups; ++g) {
    const float* own = merits + g * size;
    group_merits[g] = own[take_best(own, taken + g * size, size)];
    group_merits[g] += own[take_best(own, taken + g * size, size)];
    is_chosen[g] = false;
  }
  for (int i = 0; i < routing.top_groups; ++i)
    take_best(group_merits, is_chosen, routing.num_groups);
  for (int e = 0; e < routing.num_experts; ++e) taken[e] = !is_chosen[e / size];
}

// Fills `top_k` entries of `ids` and `weights`, best first.
inline void route(const Routing& routing, const float* logits, int32_t* ids, float* weights) {
  const int count = routing.num_experts;
  float* scores = scratch(4 * count);
  float* merits = scores + count;
  float* group_merits = merits + count;
  bool* taken = reinterpret_cast<bool*>(group_merits + count);
  memset(taken, 0, count);
  score_experts(routing, logits, scores, merits);
  if (routing.top_groups < routing.num_groups)
    rule_out_groups(routing, merits, taken, group_merits, taken + count);

  float total = 1e-20f;  // as in Transformers, which never divides by zero
  for (int k = 0; k < routing.top_k; ++k) {
    ids[k] = take_best(merits, taken, count);
    weights[k] = scores[ids[k]];
    total += weights[k];
  }
  for (int k = 0; k < routing.top_k; ++k) {
    if (routing.renormalizes) weights[k] /= total;
    if (routing.scales) weights[k] *= routing.scales[ids[k]];
  }
}

}  // namespace tailrace::TAILRACE_ISA
