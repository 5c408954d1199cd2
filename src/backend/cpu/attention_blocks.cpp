#include "backend/cpu/attention_blocks.h"

#include <numeric>

#include "backend/cpu/balance.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu/loops.h"
#include "backend/cpu/pool.h"
#include "backend/cpu/vectors.h"
#include "kernel/softmax.h"

namespace pliant::cpu {
namespace {

constexpr int64_t kMostQueries = 96;
constexpr int64_t kMostKeys = 256;
constexpr int64_t kFewestSkipped = 8;  // masked keys that are worth leaving out
constexpr float kTameLimit = 0x1p40;

/// The unit of work: some queries of one head or, where a sequence has a single query, that query
/// in all the heads of a group.
struct Block {
  const Sequence* sequence;
  int64_t head;
  int64_t first;
  int64_t rows;
  int64_t keys;  // a causal mask hides those after
  bool spans_heads;
};

/// The blocks in order, so that those which share keys are neighbours.
struct Schedule {
  explicit Schedule(const Attention& a) {
    for (const Sequence& sequence : a.sequences) {
      // Smaller blocks follow the edge of a mask more closely.
      const int64_t most =
          a.causal || sequence.mask.data != nullptr ? kMostQueries / 2 : kMostQueries;
      const bool single = sequence.queries == 1 && a.group <= kMostQueries;
      const int64_t step = even_piece(sequence.queries, most, kernel::kMaxTileHeight);
      for (int64_t head = 0; head < a.heads; head += single ? a.group : 1) {
        for (int64_t first = 0; first < sequence.queries; first += step) {
          const int64_t end = std::min(first + step, sequence.queries);
          const Block& block = blocks.emplace_back(
              Block{&sequence, head, first, single ? a.group : end - first,
                    a.causal ? std::min(end, sequence.keys) : sequence.keys, single});
          costs.push_back(static_cast<double>(block.rows + 4) *
                          static_cast<double>(block.keys + 16) *
                          static_cast<double>(a.width + a.value_width + 32));
        }
      }
    }
    work = std::reduce(costs.begin(), costs.end());
  }

  std::vector<Block> blocks;
  std::vector<double> costs;
  double work;
};

/// Runs the bodies of kernel/softmax.h.
template <class T>
class Softmax {
 public:
  struct Cursor {
    void* start;
    int64_t row_step;
    int64_t column_step;
  };
  static Cursor per_score(Matrix<T> tile) { return {tile.data, tile.row_stride * kSize, kSize}; }
  static Cursor per_row(auto* values) { return {values, sizeof(*values), 0}; }

  static const Softmax& instance() {
    static const auto* const softmax = new Softmax;  // never destroyed: threads may outlive exit
    return *softmax;
  }

  void run(const BodyCode& code, std::span<const Cursor> cursors, int64_t rows,
           int64_t columns) const {
    Pointers starts;
    Steps row_steps;
    Steps column_steps;
    for (size_t i = 0; i < cursors.size(); ++i) {
      starts[i] = static_cast<char*>(cursors[i].start);
      row_steps[i] = cursors[i].row_step;
      column_steps[i] = cursors[i].column_step;
    }
    // Rows are padded to whole vectors, because a masked store is slow.
    code.select(column_steps.data())(starts.data(), row_steps.data(), column_steps.data(), nullptr,
                                     rows, (columns + lanes_ - 1) & -lanes_);
  }

 private:
  static constexpr int64_t kSize = sizeof(T);
  static constexpr ir::DType kDType = kDTypeOf<T>;
  static BodyCode code(kernel::Body body) {
    return {std::move(body), std::make_shared<kernel::Costs>()};
  }

  int64_t lanes_ = kernel::Tiling(jit::registers(), kDType).lanes;

 public:
  BodyCode peaks = code(kernel::softmax_peaks(kDType));
  BodyCode weights = code(kernel::softmax_weights(kDType));
  BodyCode gradients = code(kernel::softmax_gradients(kDType));
};

/// Whether all elements are so far from overflow that dot products of such rows are finite.
bool is_tame(const Matrix<double>& matrix, int64_t rows, int64_t columns) {
  const auto is_small = [](double x) { return std::abs(x) < kTameLimit; };
  for (int64_t i = 0; i < rows; ++i) {
    if (!std::all_of(matrix.row(i), matrix.row(i) + columns, is_small)) return false;
  }
  return true;
}

/// As integers, magnitudes keep their order, and NaN is the greatest.
PLIANT_VECTORIZED bool is_tame(const Matrix<float>& matrix, int64_t rows, int64_t columns) {
  constexpr int kMagnitude = std::numeric_limits<int>::max();
  constexpr int64_t kLanes = sizeof(Integers) / sizeof(int);
  Integers most = {};
  for (int64_t i = 0; i < rows; ++i) {
    const float* const row = matrix.row(i);
    int64_t j = 0;
    for (; j + kLanes <= columns; j += kLanes)
      most = __builtin_elementwise_max(
          most, __builtin_bit_cast(Integers, floats_at(row + j)) & kMagnitude);
    for (; j < columns; ++j) most[0] = std::max<int>(most[0], load<int>(row + j) & kMagnitude);
  }
  return __builtin_reduce_max(most) < std::bit_cast<int>(kTameLimit);
}

/// Adds a mask whose keys are contiguous.
PLIANT_VECTORIZED void hide(const Matrix<float>& scores, const Matrix<uint8_t>& mask, int64_t rows,
                            int64_t keys) {
  using Bytes = uint8_t __attribute__((vector_size(8)));
  constexpr int64_t kLanes = sizeof(Bytes);
  for (int64_t i = 0; i < rows; ++i) {
    float* const row = scores.row(i);
    const uint8_t* const allowed = mask.row(i);
    int64_t j = 0;
    for (; j + kLanes <= keys; j += kLanes) {
      const Integers wide = __builtin_convertvector(load<Bytes>(allowed + j), Integers);
      floats_at(row + j).lanes += wide != 0 ? Floats{} : Floats{} - INFINITY;
    }
    for (; j < keys; ++j) row[j] += allowed[j] != 0 ? 0 : -INFINITY;
  }
}

int64_t key_offset(const Heads& x, const Block& block, int64_t group) {
  const Sequence& sequence = *block.sequence;
  return sequence.batch * x.batch_stride + block.head / group * x.head_stride +
         sequence.first_key * x.token_stride;
}

template <class T>
Matrix<T> key_rows(const Heads& x, const Block& block, int64_t group) {
  return {static_cast<T*>(x.data) + key_offset(x, block, group), x.token_stride};
}

/// Works through blocks on one thread.
template <class T>
class Worker {
 public:
  explicit Worker(const Attention& attention) : a_(attention) {}

  void forward(const Block& block) {
    start(block);
    const Matrix<T> out = query_rows(a_.out);
    // Not minus infinity, which would turn a score that is masked out into NaN.
    std::array<T, kMostQueries> peaks;
    std::array<T, kMostQueries> totals;
    std::fill_n(peaks.begin(), rows_, std::numeric_limits<T>::lowest());
    std::fill_n(totals.begin(), rows_, 0);
    const bool any = for_each_tile(
        [] { return true; },
        [&](int64_t first, int64_t keys, bool again) {
          const Matrix<T> scores = score(first, keys);
          std::array<T, kMostQueries> before;
          if (again) before = peaks;
          const std::array cursors = {Code::per_score(scores), Code::per_row(peaks.data())};
          code_.run(code_.peaks, cursors, rows_, keys);
          for (int64_t i = 0; again && i < rows_; ++i) {
            if (peaks[i] == before[i]) continue;
            const T factor = std::exp(before[i] - peaks[i]);
            totals[i] *= factor;
            rescale(out.row(i), factor);
          }
          code_.run(code_.weights,
                    std::array{cursors[0], cursors[1], Code::per_row(totals.data()), cursors[0]},
                    rows_, keys);
          drop(scores, first, keys);
          multiply<T>(
              {rows_, a_.value_width, keys, scores, stored(a_.v, v_, first), out, 1, again});
        });
    const Matrix<T> logsumexp = query_rows(a_.logsumexp);
    for (int64_t i = 0; i < rows_; ++i) {
      if (!any) std::fill_n(out.row(i), a_.value_width, 0);
      if (totals[i] != 0) rescale(out.row(i), 1 / totals[i]);
      *logsumexp.row(i) = totals[i] == 0 ? 0 : peaks[i] + std::log(totals[i]);
    }
  }

  void backward(const Block& block, const AttentionGradients& gradients, Matrix<T> dk,
                Matrix<T> dv) {
    start(block);
    const Matrix<T> grad = query_rows(gradients.out);
    const Matrix<T> dq = query_rows(gradients.q);
    std::array<T, kMostQueries> logsumexp;
    std::array<T, kMostQueries> dots;
    for (int64_t i = 0; i < rows_; ++i) {
      logsumexp[i] = *query_rows(a_.logsumexp).row(i);
      dots[i] = std::transform_reduce(grad.row(i), grad.row(i) + a_.value_width,
                                      query_rows(a_.out).row(i), T{0});
    }
    const auto tame = [&] {
      return is_tame(grad, rows_, a_.value_width) && is_tame(Matrix<T>{dots.data()}, 1, rows_);
    };
    const bool any = for_each_tile(tame, [&](int64_t first, int64_t keys, bool again) {
      // Weights replace the scores, and the gradients of the scores replace those of the weights.
      const Matrix<T> weights = score(first, keys);
      const Matrix<T> slopes = weights.from(rows_);
      multiply<T>(
          {rows_, keys, a_.value_width, grad, v_.from(first).transposed(), slopes, 1, false, true});
      drop(slopes, first, keys);
      code_.run(code_.gradients,
                std::array{Code::per_score(weights), Code::per_row(logsumexp.data()),
                           Code::per_score(slopes), Code::per_row(dots.data()),
                           Code::per_score(weights), Code::per_score(slopes)},
                rows_, keys);
      drop(weights, first, keys);
      multiply<T>(
          {keys, a_.value_width, rows_, weights.transposed(), grad, dv.from(first), 1, true});
      multiply<T>({keys, a_.width, rows_, slopes.transposed(), q_, dk.from(first), scale_, true});
      multiply<T>({rows_, a_.width, keys, slopes, k_.from(first), dq, scale_, again});
    });
    for (int64_t i = 0; i < rows_ && !any; ++i) std::fill_n(dq.row(i), a_.width, 0);
  }

 private:
  using Code = Softmax<T>;
  static constexpr T kHidden = -std::numeric_limits<T>::infinity();
  static constexpr int64_t kPadding = kernel::kMaxVectorBytes / sizeof(T);

  [[nodiscard]] Matrix<T> query_rows(const Heads& x) const {
    const Sequence& sequence = *block_->sequence;
    return {static_cast<T*>(x.data) + sequence.batch * x.batch_stride +
                block_->head * x.head_stride +
                (sequence.first_query + block_->first) * x.token_stride,
            block_->spans_heads ? x.head_stride : x.token_stride};
  }

  void start(const Block& block) {
    block_ = &block;
    rows_ = block.rows;
    q_ = query_rows(a_.q);
    k_ = key_rows<T>(a_.k, block, a_.group);
    v_ = key_rows<T>(a_.v, block, a_.group);
  }

  /// The keys or the values from this one on.
  [[nodiscard]] Stored stored(const Heads& heads, Matrix<T> rows, int64_t first) const {
    if (!a_.narrow) return rows.from(first);
    return Stored(heads.data, heads.token_stride, 1, *a_.narrow)
        .moved(key_offset(heads, *block_, a_.group))
        .from(first);
  }

  void rescale(T* row, T factor) const {
    for (int64_t j = 0, width = a_.value_width; j < width; ++j) row[j] *= factor;
  }

  /// Calls `action` with the mask, as a matrix of bytes or of numbers to add.
  void with_mask(int64_t first, const auto& action) const {
    const Sequence& sequence = *block_->sequence;
    const Heads& mask = sequence.mask;
    const auto call = [&](auto* data) {
      const Matrix rows{data + block_->head * mask.head_stride + block_->first * mask.token_stride,
                        block_->spans_heads ? mask.head_stride : mask.token_stride,
                        sequence.mask_key_stride};
      action(rows.from(0, first));
    };
    if (mask.data == nullptr) return;
    a_.mask_is_bool ? call(static_cast<uint8_t*>(mask.data)) : call(static_cast<T*>(mask.data));
  }
  static T bias(uint8_t allowed) { return allowed != 0 ? 0 : kHidden; }
  static T bias(T number) { return number; }
  static uint8_t shows(uint8_t allowed) { return allowed; }
  static uint8_t shows(T number) { return number != kHidden; }

  /// The shortest range of the tile outside which the mask hides every key from every query.
  [[nodiscard]] std::pair<int64_t, int64_t> visible(int64_t first, int64_t keys) const {
    std::array<uint8_t, kMostKeys> seen{};
    with_mask(first, [&](auto mask) {
      for (int64_t i = 0; i < (mask.row_stride == 0 ? 1 : rows_); ++i) {
        for (int64_t j = 0; j < keys; ++j) seen[j] |= shows(*mask.from(i, j).data);
        if (seen[0] != 0 && seen[keys - 1] != 0) return;
      }
    });
    int64_t begin = 0;
    int64_t end = keys;
    while (begin < end && seen[begin] == 0) ++begin;
    while (begin < end && seen[end - 1] == 0) --end;
    return {begin, end};
  }

  /// Calls `visit(first, keys, again)` for each tile of keys, and returns whether there was one.
  bool for_each_tile(const auto& is_rest_tame, const auto& visit) const {
    const int64_t step = even_piece(block_->keys, kMostKeys, kPadding);
    bool again = false;
    for (int64_t first = 0; first < block_->keys; first += step) {
      const int64_t keys = std::min(step, block_->keys - first);
      std::pair<int64_t, int64_t> range(0, keys);
      if (block_->sequence->mask.data != nullptr && rows_ >= kManyQueries && !a_.narrow) {
        // A mask is added to the scores, so a NaN or an infinity shows through it.
        const auto [begin, end] = visible(first, keys);
        const auto tame = [&](int64_t from, int64_t to) {
          return is_tame(k_.from(first + from), to - from, a_.width) &&
                 is_tame(v_.from(first + from), to - from, a_.value_width);
        };
        if (keys - (end - begin) >= kFewestSkipped && std::abs(scale_) * a_.width < kTameLimit &&
            tame(0, begin) && tame(end, keys) && is_tame(q_, rows_, a_.width) && is_rest_tame()) {
          range = {begin, end};
        }
      }
      if (range.first == range.second) continue;
      visit(first + range.first, range.second - range.first, std::exchange(again, true));
    }
    return again;
  }

  /// The masked scores of a tile. As many rows again are free after them.
  Matrix<T> score(int64_t first, int64_t keys) {
    const Matrix<T> scores{memory_.data(), round_up(keys, kPadding) + kPadding};
    multiply<T>({rows_, keys, a_.width, q_, stored(a_.k, k_, first).transposed(), scores, scale_,
                 false, true});
    with_mask(first, [&]<class Entry>(Matrix<Entry> mask) {
      if constexpr (std::is_same_v<T, float> && std::is_same_v<Entry, uint8_t>) {
        if (mask.column_stride == 1) return hide(scores, mask, rows_, keys);
      }
      for (int64_t i = 0; i < rows_; ++i) {
        T* __restrict const row = scores.row(i);
        for (int64_t j = 0; j < keys; ++j) row[j] += bias(*mask.from(i, j).data);
      }
    });
    for (int64_t i = 0; i < rows_; ++i) {
      const int64_t seen = a_.causal ? std::max<int64_t>(block_->first + i + 1 - first, 0) : keys;
      if (seen < keys) std::fill(scores.row(i) + seen, scores.row(i) + keys, kHidden);
      std::fill_n(scores.row(i) + keys, kPadding, kHidden);
    }
    return scores;
  }

  /// Applies dropout to a tile of weights, or of their gradients.
  void drop(Matrix<T> tile, int64_t first, int64_t keys) const {
    if (a_.kept == nullptr) return;
    const Sequence& sequence = *block_->sequence;
    // A block that spans heads has one query, so its rows too follow each other in the mask.
    const int64_t first_row = block_->head * sequence.queries + block_->first;
    const auto factor = static_cast<T>(a_.kept_factor);
    for (int64_t i = 0; i < rows_; ++i) {
      const bool* const kept =
          a_.kept + sequence.first_weight + (first_row + i) * sequence.keys + first;
      T* __restrict const row = tile.row(i);
      for (int64_t j = 0; j < keys; ++j) row[j] *= static_cast<T>(kept[j]) * factor;
    }
  }

  const Attention& a_;
  const Code& code_ = Code::instance();
  T scale_ = static_cast<T>(a_.scale);
  Scratch<T> memory_{2 * kMostQueries * (kMostKeys + kPadding)};
  // Of the current block.
  const Block* block_ = nullptr;
  int64_t rows_ = 0;
  Matrix<T> q_, k_, v_;
};

}  // namespace

template <class T>
void attend(const Attention& attention) {
  // Costs do not know what a mask lets a block skip, so threads take several shares as they can.
  constexpr int64_t kSharesPerThread = 4;
  const Schedule schedule(attention);
  const int64_t threads = threads_for(schedule.work);
  run_shares(schedule.costs, kSharesPerThread * threads, threads,
             [&](int64_t, int64_t first, int64_t last) {
               Worker<T> worker(attention);
               for (int64_t i = first; i < last; ++i) worker.forward(schedule.blocks[i]);
             });
}

template <class T>
void attend_backward(const Attention& attention, const AttentionGradients& gradients) {
  const Schedule schedule(attention);
  const std::vector<Block>& blocks = schedule.blocks;
  const int64_t group = attention.group;
  const int64_t widths = attention.width + attention.value_width;
  const auto same_keys = [&](int64_t i, int64_t j) {
    return blocks[i].sequence == blocks[j].sequence &&
           blocks[i].head / group == blocks[j].head / group;
  };
  // A share that starts with the keys on which the one before it ends adds to sums of its own.
  struct Partial {
    const Block* block = nullptr;
    std::vector<T> sums;  // for each key, the gradient of k and then that of v
  };
  const int64_t threads = threads_for(2 * schedule.work);
  std::vector<Partial> partials(threads);
  run_shares(schedule.costs, threads, threads, [&](int64_t share, int64_t first, int64_t last) {
    Worker<T> worker(attention);
    int64_t i = first;
    for (Partial& partial = partials[share]; first > 0 && i < last && same_keys(first - 1, i);
         ++i) {
      partial.block = &blocks[i];
      partial.sums.resize(blocks[i].sequence->keys * widths);
      const Matrix<T> sums{partial.sums.data(), widths};
      worker.backward(blocks[i], gradients, sums, sums.from(0, attention.width));
    }
    for (; i < last; ++i) {
      worker.backward(blocks[i], gradients, key_rows<T>(gradients.k, blocks[i], group),
                      key_rows<T>(gradients.v, blocks[i], group));
    }
  });
  for (const auto& [block, sums] : partials) {
    const T* next = sums.data();
    for (int64_t key = 0; block != nullptr && key < block->sequence->keys; ++key) {
      for (const auto& [heads, width] : {std::pair(&gradients.k, attention.width),
                                         std::pair(&gradients.v, attention.value_width)}) {
        T* const row = key_rows<T>(*heads, *block, group).row(key);
        for (int64_t j = 0; j < width; ++j) row[j] += *next++;
      }
    }
  }
}

template void attend<float>(const Attention&);
template void attend<double>(const Attention&);
template void attend_backward<float>(const Attention&, const AttentionGradients&);
template void attend_backward<double>(const Attention&, const AttentionGradients&);

}  // namespace pliant::cpu
