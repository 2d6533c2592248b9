#include <numeric>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "runtime/data/batch_iterator.h"
#include "runtime/ranks/object_collectives.h"

namespace muster::detail {
namespace {

class JoinedIterator final : public BatchIterator {
 public:
  JoinedIterator(Loader& loader, std::unique_ptr<BatchIterator> own)
      : process_group_(loader.process_group), source_(*loader.source), own_(std::move(own)) {}

  LoadedBatch next(bool is_for_training) override {
    if (has_ended_) return {};
    LoadedBatch loaded = own_ ? own_->next(is_for_training) : LoadedBatch();
    if (!loaded.batch) own_.reset();
    const bool has_more = loaded.batch && !loaded.info.is_last;
    const auto all =
        core::gather_numbers(process_group_, kTag, {loaded.info.examples, has_more ? 1U : 0U});
    const std::vector<std::size_t>& examples = all[0];
    const std::size_t total = std::reduce(examples.begin(), examples.end());
    has_ended_ = std::ranges::max(all[1]) == 0;
    if (total == 0) return {};

    if (std::exchange(is_first_, false) && std::ranges::min(examples) == 0) {
      lend(loaded, examples);
    }
    if (!loaded.batch) {
      loaded = {.batch = clone(filler_), .info = {.examples = filler_examples_}};
    } else if (!has_more && !has_ended_) {
      // A copy, because the loop's body may change its batch.
      filler_ = clone(loaded.batch);
      filler_examples_ = loaded.info.examples;
    }
    loaded.info.is_last = has_ended_;
    loaded.share = {loaded.info.real_examples, total};
    return loaded;
  }

 private:
  static constexpr const char* kTag = "a step of join_uneven_inputs()";

  /// Collective. Ranks that have no batch at all get the first of a rank that has.
  void lend(const LoadedBatch& loaded, const std::vector<std::size_t>& examples) {
    if (!source_.traits().can_send) {
      fail(
          "rank {} has no batch at all, and this type of batch cannot be sent to it as a filler; "
          "give the type tie_members()",
          std::ranges::min_element(examples) - examples.begin());
    }
    const auto lender = std::ranges::max_element(examples);
    PackedObject packed = loaded.batch ? source_.pack(loaded.batch) : PackedObject();
    packed = send_packed(process_group_, kTag, packed, static_cast<int>(lender - examples.begin()));
    if (loaded.batch) return;
    filler_ = source_.unpack(std::move(packed));
    filler_examples_ = *lender;
  }

  Erased clone(const Erased& batch) const {
    Erased copy = source_.copy(batch);
    if (!copy) {
      fail("join_uneven_inputs() repeats a batch as a filler, so its type must be copyable");
    }
    source_.for_each_tensor(copy, [](at::Tensor& tensor) { tensor = tensor.clone(); });
    return copy;
  }

  core::ProcessGroup& process_group_;
  BatchSource& source_;
  std::unique_ptr<BatchIterator> own_;
  bool is_first_ = true;
  bool has_ended_ = false;
  Erased filler_;
  std::size_t filler_examples_ = 0;
};

}  // namespace

std::unique_ptr<BatchIterator> join_iterator(Loader& loader, std::unique_ptr<BatchIterator> own) {
  return std::make_unique<JoinedIterator>(loader, std::move(own));
}

}  // namespace muster::detail
