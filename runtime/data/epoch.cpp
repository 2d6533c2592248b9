#include "runtime/data/epoch.h"

#include <limits>

#include "base/fail.h"

namespace muster::detail {
namespace {

class IndexedEpoch final : public Epoch {
 public:
  /// An empty `order` stands for the dataset's own.
  IndexedEpoch(BatchSource& source, const BatchPlan& plan, std::size_t examples,
               std::size_t position, std::vector<std::size_t> order)
      : source_(source),
        plan_(plan),
        examples_(examples),
        position_(std::min(position, examples)),
        order_(std::move(order)) {}

  GlobalBatch next() override {
    const std::size_t size = plan_.next_size(examples_ - position_);
    const std::size_t start = std::exchange(position_, position_ + size);
    return {size, [this, start](const RankBatch& rank_batch) {
              std::vector<std::size_t> indices(rank_batch.count);
              for (std::size_t i = 0; i < rank_batch.count; ++i) {
                const std::size_t position = (start + rank_batch.first + i) % examples_;
                indices[i] = order_.empty() ? position : order_[position];
              }
              return source_.read(indices);
            }};
  }

 private:
  BatchSource& source_;
  BatchPlan plan_;
  std::size_t examples_;
  std::size_t position_;
  std::vector<std::size_t> order_;
};

/// Consecutive examples of a stream.
struct ExampleRun {
  std::vector<StreamPiece> pieces;
  std::size_t size = 0;

  void append(const Erased& examples, RowRange range) {
    if (range.count == 0) return;
    pieces.push_back({examples, range});
    size += range.count;
  }
  /// Stops at the end of `other`.
  void append(const ExampleRun& other, RowRange wanted) {
    for (const StreamPiece& piece : other.pieces) {
      const std::size_t passed = std::min(wanted.first, piece.range.count);
      const std::size_t taken = std::min(wanted.count, piece.range.count - passed);
      append(piece.examples, {piece.range.first + passed, taken});
      wanted = {wanted.first - passed, wanted.count - taken};
    }
  }
};

class StreamEpoch final : public Epoch {
 public:
  StreamEpoch(BatchSource& source, const BatchPlan& plan, std::size_t request, bool& was_read)
      : source_(source), plan_(plan), request_(request), was_read_(was_read) {
    if (source.traits().ends_at_size) left_ = source.size().value_or(left_);
  }

  void skip(std::size_t count) {
    while (count > 0 && has_more()) count -= take(std::min(count, request_)).size;
  }

  GlobalBatch next() override {
    ExampleRun batch = take(plan_.global_batch());
    const std::size_t size = plan_.next_size(batch.size);
    ExampleRun head = plan_.repeats(size) ? head_ : ExampleRun();
    return {size,
            [this, batch = std::move(batch), head = std::move(head)](const RankBatch& rank_batch) {
              ExampleRun own;
              own.append(batch, {rank_batch.first, rank_batch.real});
              while (own.size < rank_batch.count) {
                const std::size_t past_the_end = rank_batch.first + own.size - batch.size;
                own.append(head, {past_the_end % head.size, rank_batch.count - own.size});
              }
              return source_.join(own.pieces);
            }};
  }

 private:
  ExampleRun take(std::size_t count) {
    ExampleRun run;
    while (run.size < count && has_more()) {
      RowRange& rest = unused_.range;
      const std::size_t taken = std::min(count - run.size, rest.count);
      run.append(unused_.examples, {rest.first, taken});
      rest = {rest.first + taken, rest.count - taken};
    }
    return run;
  }

  bool has_more() {
    if (unused_.range.count > 0) return true;
    if (left_ == 0) return false;
    unused_ = source_.read_next(std::min(request_, left_));
    const std::size_t count = unused_.range.count = std::min(unused_.range.count, left_);
    if (count == 0 && head_.size == 0 && was_read_ && !source_.traits().can_restart) {
      fail("the stream was used up by an earlier loop; give it a reset() that starts it again");
    }
    was_read_ = was_read_ || count > 0;
    left_ = count == 0 ? 0 : left_ - count;
    head_.append(unused_.examples, {0, std::min(count, plan_.global_batch() - head_.size)});
    return count > 0;
  }

  BatchSource& source_;
  BatchPlan plan_;
  std::size_t request_;
  bool& was_read_;
  std::size_t left_ = std::numeric_limits<std::size_t>::max();
  StreamPiece unused_;
  /// The epoch's first global batch, from which the last is filled.
  ExampleRun head_;
};

}  // namespace

std::unique_ptr<Epoch> indexed_epoch(BatchSource& source, const BatchPlan& plan,
                                     const LoaderState& start, std::size_t examples, bool shuffle) {
  source.start_epoch(start.epoch);
  if (source.size() != examples) {
    fail("the dataset had {} examples when it was prepared, and has {} now; prepare it again",
         examples, source.size().value_or(0));
  }
  return std::make_unique<IndexedEpoch>(
      source, plan, examples, start.examples,
      shuffle ? shuffled_order(examples, start.seed, start.epoch) : std::vector<std::size_t>());
}

std::unique_ptr<Epoch> stream_epoch(BatchSource& source, const BatchPlan& plan,
                                    const LoaderState& start, std::size_t request, bool& was_read) {
  source.start_epoch(start.epoch);
  auto epoch = std::make_unique<StreamEpoch>(source, plan, request, was_read);
  epoch->skip(start.examples);
  return epoch;
}

}  // namespace muster::detail
