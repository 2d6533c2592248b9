#include "offload/source.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include "base/fail.h"
#include "core/comm/device/gpus.h"
#include "core/io/archived.h"
#include "core/io/checkpoint.h"

namespace muster::offload {

Source::Source(core::StoredTensor stored, std::optional<at::ScalarType> rounded_to)
    : stored_(std::move(stored)), rounded_to_(rounded_to) {}

Source::Source(const at::Tensor& values, std::optional<at::ScalarType> rounded_to)
    : values_(values.contiguous().view(-1)), rounded_to_(rounded_to) {}

bool Source::is_exactly(at::ScalarType wanted) const {
  return dtype() == wanted && rounded_to_.value_or(wanted) == wanted;
}

bool Source::can_be_mapped_as(at::ScalarType dtype) const {
  return stored_ && is_exactly(dtype) && stored_->strides.empty() &&
         stored_->offset % c10::elementSize(dtype) == 0;
}

at::Tensor Source::as_they_are(c10::Device device, at::ScalarType dtype) const {
  return !stored_ && values_.device() == device && is_exactly(dtype) ? values_ : at::Tensor();
}

bool Source::pin(c10::Device gpu) {
  constexpr std::size_t kWorthPinningBytes = std::size_t{1} << 20;
  if (stored_ || !values_.is_cpu() || values_.nbytes() < kWorthPinningBytes) return true;
  const std::shared_ptr<void> memory = core::allocate_pinned(gpu, values_.nbytes());
  if (!memory) return false;
  const c10::InferenceMode no_autograd;
  const auto keep_memory = [memory](void* /*data*/) {};
  values_ = at::from_blob(memory.get(), values_.sizes(), keep_memory, dtype()).copy_(values_);
  is_pinned_ = true;
  return true;
}

at::Tensor Source::piece(std::int64_t first, std::int64_t count, bool is_for_device) const {
  const bool is_staged = stored_ || (is_for_device && values_.is_cpu() && !is_pinned_);
  if (!is_staged) return values_.narrow(0, first, count);
  at::Tensor piece = at::empty({count}, at::dtype(dtype()).pinned_memory(is_for_device));
  if (!stored_) return piece.copy_(values_.narrow(0, first, count));
  core::read_elements(*stored_, first, piece);
  return piece;
}

void Source::read(std::int64_t first, const at::Tensor& out) const {
  // `out` may have been made in this mode, and on another thread.
  const c10::InferenceMode no_autograd;
  if (stored_) core::require_unchanged(*stored_->file);
  if (stored_ && out.is_cpu() && is_exactly(out.scalar_type())) {
    core::read_elements(*stored_, first, out);
  } else if (is_pinned_ && is_exactly(out.scalar_type())) {
    out.copy_(values_.narrow(0, first, out.numel()));
  } else {
    // LibTorch keeps its own pinned pieces until they have been read, but not ours.
    const bool non_blocking = is_on_host() && !is_pinned_;
    core::for_each_piece(out.numel(), dtype(), [&](std::int64_t start, std::int64_t count) {
      at::Tensor values = piece(first + start, count, !out.is_cpu());
      // Types change on the device, so the copy to it is of the stored bytes.
      if (!is_exactly(out.scalar_type())) {
        values = values.to(out.device(), dtype(), non_blocking).to(rounded_to_.value_or(dtype()));
      }
      out.narrow(0, start, count).copy_(values, non_blocking);
    });
  }
  if (stored_) core::require_unchanged(*stored_->file);
}

at::Tensor Source::whole(c10::Device device, at::ScalarType dtype) const {
  at::Tensor all = as_they_are(device, dtype);
  if (all.defined()) return all;
  all = at::empty({stored_ ? stored_->spec.count() : values_.numel()},
                  at::device(device).dtype(dtype));
  read(0, all);
  return all;
}

}  // namespace muster::offload
