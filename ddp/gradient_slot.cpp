#include "ddp/gradient_slot.h"

#include <c10/util/strides.h>

#include "core/tensor/storage.h"

namespace muster::ddp {

GradientSlot::GradientSlot(at::Tensor parameter, at::Tensor memory)
    : parameter_(std::move(parameter)),
      memory_(std::move(memory)),
      sizes_(parameter_.sizes()),
      strides_(parameter_.is_non_overlapping_and_dense() ? c10::DimVector(parameter_.strides())
                                                         : c10::contiguous_strides(sizes_)),
      values_(make_values()) {}

at::Tensor GradientSlot::make_values() const {
  c10::DataPtr pointer(
      memory_.mutable_data_ptr(), new at::Tensor(memory_),
      [](void* owner) { delete static_cast<at::Tensor*>(owner); }, memory_.device());
  c10::Storage storage(c10::Storage::use_byte_size_t(), memory_.nbytes(), std::move(pointer));
  return core::make_view(std::move(storage), sizes_, strides_, 0, memory_.scalar_type());
}

bool GradientSlot::is_shown() const {
  const at::Tensor& gradient = parameter_.grad();
  return gradient.defined() && core::is_on(gradient, values_.storage()) &&
         gradient.storage_offset() == 0 && gradient.sizes() == values_.sizes() &&
         gradient.strides() == values_.strides();
}

void GradientSlot::leave_kept_tensors() {
  // `set_data` on the gradient has taken it elsewhere.
  if (values_.const_data_ptr() != memory_.const_data_ptr() && memory_.numel() > 0) {
    values_ = make_values();
  }
  if (is_shown() || (values_.use_count() == 1 && values_.storage().use_count() == 1)) return;
  core::unbind(values_.storage(), core::take_memory(memory_.clone().storage()));
  values_ = make_values();
}

bool GradientSlot::collect() const {
  const at::Tensor& gradient = parameter_.grad();
  if (gradient.defined() && !is_shown()) values_.copy_(gradient.to_dense());
  return gradient.defined();
}

void GradientSlot::collect_or_zero() const {
  if (!collect()) values_.zero_();
}

void GradientSlot::show() const {
  if (is_shown()) return;
  at::Tensor& gradient = parameter_.mutable_grad();
  const bool can_take_them =
      gradient.defined() && gradient.layout() == at::kStrided &&
      gradient.is_non_overlapping_and_dense() && gradient.sizes() == values_.sizes() &&
      gradient.dtype() == values_.dtype() && !gradient.requires_grad() && !gradient.is_inference();
  if (can_take_them) {
    gradient.copy_(values_);
  } else {
    gradient = values_;
  }
}

}  // namespace muster::ddp
