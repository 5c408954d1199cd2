// Attention on raw memory, for jagged and dense batches alike. A block of queries meets one tile
// of keys at a time under a running softmax, so the scores never exist whole.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernel/tile.h"

namespace pliant::cpu {

/// Where the contiguous vector of each token and head lies. Strides count elements.
struct Heads {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t token_stride = 0;
};

/// Queries and the keys that they attend to.
struct Sequence {
  int64_t batch;
  int64_t first_query;
  int64_t queries;
  int64_t first_key;
  int64_t keys;
  int64_t first_weight = 0;  // where its [heads, queries, keys] start in `kept`
  /// If it has a mask: a vector of keys for each head and query, from its own first on.
  Heads mask;
  int64_t mask_key_stride = 1;
};

/// With fewer queries, looking at the keys costs as much as using them.
constexpr int64_t kManyQueries = 8;

struct Attention {
  std::vector<Sequence> sequences;
  int64_t heads;
  int64_t group;  // query heads for each head of keys
  int64_t width;
  int64_t value_width;
  double scale;
  bool causal;
  const bool* kept = nullptr;  // with dropout, whether each weight survives
  double kept_factor = 1;
  Heads q, k, v, out, logsumexp;
  bool mask_is_bool = false;
  /// Of k and v, where a forward with few queries reads them in half precision.
  std::optional<kernel::Element> narrow;
};

struct AttentionGradients {
  Heads out, q, k, v;
};

/// Writes `out` and `logsumexp`, which are 0 for a query that may attend to no key.
template <class T>
void attend(const Attention& attention);

/// Writes the gradient of q, and adds to those of k and v.
template <class T>
void attend_backward(const Attention& attention, const AttentionGradients& gradients);

}  // namespace pliant::cpu
