#pragma once

#include <mutex>

#include "core/tensor/routing.h"
#include "core/tensor/storage.h"
#include "offload/fetcher.h"

// What stands behind the tensors of a dispatched model. See Note [Hollow tensors].
namespace muster::offload {

/// A weight that stays on its device, and draws operators to it. See Note [Routing].
class Resident final : public core::Provider {
 public:
  /// Without `may_move`, it refuses `to()`, which then fails before it has moved half a model.
  static void bind(const c10::Storage& storage, bool may_move);

  Resident(c10::DataPtr memory, bool may_move) : memory_(std::move(memory)), may_move_(may_move) {}

  bool take_over(core::OperatorCall& call) override;
  void acquire(const at::Tensor& /*tensor*/) override {}
  bool is_dispatched() const override { return true; }

 private:
  core::Routing routing_;
  c10::DataPtr memory_;
  bool may_move_;
};

/// A weight that has memory only while operators use it, or while it is held.
class Offloaded final : public core::Provider {
 public:
  static void bind(const c10::Storage& storage, const std::string& name,
                   std::shared_ptr<Fetcher> fetcher, std::size_t weight);

  Offloaded(const std::string& name, std::shared_ptr<Fetcher> fetcher, std::size_t weight);

  bool take_over(core::OperatorCall& call) override;
  void acquire(const at::Tensor& tensor) override;
  void before_run() override { fetcher_->look_ahead(); }
  void after_run() override;
  void release(bool was_written) override;
  bool is_dispatched() const override { return true; }

  /// Like `acquire`, but the memory may be written to. `release` ends it too.
  void hold(const at::Tensor& tensor);

 private:
  void keep_changes();

  core::Routing routing_;
  std::string name_;
  std::string explanation_;
  std::shared_ptr<Fetcher> fetcher_;
  std::size_t weight_;

  std::mutex mutex_;
  int users_ = 0;
  /// Only while in use, because the storage owns this provider.
  c10::Storage storage_;
  bool is_fetched_ = false;
  at::Tensor held_;
  /// Writes through a pointer leave no other trace.
  std::size_t held_hash_ = 0;
};

}  // namespace muster::offload
