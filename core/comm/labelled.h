#pragma once

#include "core/comm/process_group.h"

namespace muster::core {

/// Adds a label to the purpose of each collective. Two models can have units of the same name and
/// size, and ranks that use different models must not take them for the same.
class LabelledCommunicator final : public ProcessGroup {
 public:
  LabelledCommunicator(ProcessGroup& inner, std::string label)
      : ProcessGroup(inner.rank(), inner.size(), inner.device()),
        inner_(inner),
        label_(std::move(label)) {}

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    return inner_.allocate(count, dtype);
  }
  Work start(Collective op) override { return inner_.start(labelled(std::move(op))); }
  void run(Collective op) override { inner_.run(labelled(std::move(op))); }

 private:
  Collective labelled(Collective op) const {
    op.purpose += label_;
    return op;
  }

  ProcessGroup& inner_;
  std::string label_;
};

}  // namespace muster::core
