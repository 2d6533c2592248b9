#pragma once

#include <mutex>

#include "core/io/stored_tensor.h"
#include "core/quant/packing.h"
#include "core/tensor/storage.h"

// Note [Quantised weights]
// The model keeps its weight, which is hollow. Its values are in a *packed* tensor, which
// `NamedTensors` lists in its place: so that is what is loaded, sharded, offloaded and counted.
// With no gradient to record, a product on the CPU runs on the packed tensor. For any other
// operator, the weight is expanded for as long as that runs, so autograd and LoRA see an ordinary
// one.
namespace muster::core {

class Quantized final : public Provider {
 public:
  /// For a contiguous matrix that fills its storage. If it is pending, so is the packed tensor.
  static void convert(const at::Tensor& weight, const Packing& packing, const std::string& name);
  /// Null for any other tensor.
  static std::shared_ptr<Quantized> of(const at::Tensor& tensor);
  /// The packed tensor of a quantised weight. Any other gives itself.
  static at::Tensor stored_form(const at::Tensor& tensor);
  /// Puts a quantised weight on its packed tensor's device, in that type.
  static void follow_packed(const at::Tensor& weight, at::ScalarType dtype);

  Quantized(const Packing& packing, at::Tensor packed, std::string name, bool is_archived)
      : packing_(packing),
        packed_(std::move(packed)),
        name_(std::move(name)),
        is_archived_(is_archived) {}

  const Packing& packing() const { return packing_; }
  /// Whether the weight was still in its model's file when it was converted.
  bool is_archived() const { return is_archived_; }
  /// What the packed tensor is to hold, if the weight is that.
  at::Tensor read_packed(const StoredTensor& stored, at::ScalarType dtype) const;

  bool take_over(OperatorCall& call) override;
  void acquire(const at::Tensor& tensor) override;
  void release(bool was_written) override;
  bool is_dispatched() const override { return core::is_dispatched(packed_); }

 private:
  std::string explanation() const;
  void refuse_changes(const OperatorCall& call) const;
  bool run_product(OperatorCall& call) const;
  /// `compute` reads the packed tensor, wherever that rests.
  at::Tensor with_packed(const std::function<at::Tensor()>& compute) const;

  Packing packing_;
  at::Tensor packed_;
  std::string name_;
  bool is_archived_;

  std::mutex mutex_;
  int users_ = 0;
  /// Only while in use, because they own this provider. Views that the model made before
  /// `follow_packed` have a storage of their own.
  std::vector<std::pair<c10::Storage, at::Tensor>> expanded_;
};

}  // namespace muster::core
