#include <numeric>

#include "core/comm/agreement.h"
#include "runtime/data/feed.h"
#include "runtime/ranks/post.h"
#include "settings/fail.h"

namespace muster::detail {
namespace {

class JoinedFeed final : public Feed {
 public:
  JoinedFeed(Loader& loader, std::unique_ptr<Feed> own)
      : process_group_(loader.process_group), source_(*loader.source), own_(std::move(own)) {}

  Delivery next(bool is_for_training) override {
    if (has_ended_) return {};
    Delivery delivery = own_ ? own_->next(is_for_training) : Delivery();
    if (!delivery.batch) own_.reset();
    const bool has_more = delivery.batch && !delivery.info.is_last;
    const auto all = core::gather_numbers(process_group_, kPurpose,
                                          {delivery.info.examples, has_more ? 1U : 0U});
    const std::vector<std::size_t>& examples = all[0];
    const std::size_t total = std::reduce(examples.begin(), examples.end());
    has_ended_ = std::ranges::max(all[1]) == 0;
    if (total == 0) return {};

    if (std::exchange(is_first_, false) && std::ranges::min(examples) == 0) {
      lend(delivery, examples);
    }
    if (!delivery.batch) {
      delivery = {.batch = clone(filler_), .info = {.examples = filler_examples_}};
    } else if (!has_more && !has_ended_) {
      // A copy, because the loop's body may change its batch.
      filler_ = clone(delivery.batch);
      filler_examples_ = delivery.info.examples;
    }
    delivery.info.is_last = has_ended_;
    delivery.share = {delivery.info.real_examples, total};
    return delivery;
  }

 private:
  static constexpr const char* kPurpose = "a step of join_uneven_inputs()";

  /// Collective. Ranks that have no batch at all get the first of a rank that has.
  void lend(const Delivery& delivery, const std::vector<std::size_t>& examples) {
    if (!source_.traits().can_send) {
      fail(
          "rank {} has no batch at all, and this type of batch cannot be sent to it as a filler; "
          "give the type tie_members()",
          std::ranges::min_element(examples) - examples.begin());
    }
    const auto lender = std::ranges::max_element(examples);
    Parcel parcel = delivery.batch ? source_.pack(delivery.batch) : Parcel();
    parcel =
        send_parcel(process_group_, kPurpose, parcel, static_cast<int>(lender - examples.begin()));
    if (delivery.batch) return;
    filler_ = source_.unpack(std::move(parcel));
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
  std::unique_ptr<Feed> own_;
  bool is_first_ = true;
  bool has_ended_ = false;
  Erased filler_;
  std::size_t filler_examples_ = 0;
};

}  // namespace

std::unique_ptr<Feed> join_feed(Loader& loader, std::unique_ptr<Feed> own) {
  return std::make_unique<JoinedFeed>(loader, std::move(own));
}

}  // namespace muster::detail
