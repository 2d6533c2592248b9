#include "runtime/state/restoration.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include "core/comm/agreement.h"
#include "core/text.h"
#include "core/torch/views.h"
#include "runtime/state/parts.h"
#include "settings/fail.h"

namespace muster::state {

void Restoration::fill(const std::string& part, const std::string& name, at::IntArrayRef shape,
                       const at::Tensor& values, const core::Shard* shard) {
  const SavedPart& tensors = manifest_.part(part);
  const auto found = tensors.find(name);
  if (found == tensors.end()) {
    object(fmt::format("its {} lacks '{}'", part, name));
    return;
  }
  const SavedTensor& saved = found->second;
  const bool converts = saved.dtype == values.scalar_type() ||
                        (at::isFloatingType(saved.dtype) && values.is_floating_point());
  if (saved.shape != shape || !converts) {
    object(fmt::format("'{}' of its {} is {} {}, and here {} {}", name, part,
                       core::dtype_text(saved.dtype), core::shape_text(saved.shape),
                       core::dtype_text(values.scalar_type()), core::shape_text(shape)));
    return;
  }
  at::Tensor dense = values.detach();
  if (!dense.is_contiguous()) {
    dense = at::empty(values.sizes(), values.options());
    afterwards([=] { core::copy_into(values.detach(), dense); });
  }
  const core::Range all{0, c10::multiply_integers(shape)};
  wants_.push_back({&saved,
                    [=](int rank) { return shard != nullptr ? shard->range_on(rank) : all; },
                    dense.view(-1)});
}

at::Tensor Restoration::fetch(const std::string& name, const std::function<bool(int)>& is_for) {
  const SavedPart& tensors = manifest_.part(kRanksPart);
  const auto found = tensors.find(name);
  if (found == tensors.end()) {
    object(fmt::format("it lacks '{}'", name));
    return {};
  }
  const SavedTensor& saved = found->second;
  const at::Tensor values = is_for(rank_) ? at::empty(saved.shape, saved.dtype) : at::Tensor();
  const std::int64_t count = c10::multiply_integers(saved.shape);
  wants_.push_back({&saved, [=](int rank) { return core::Range{0, is_for(rank) ? count : 0}; },
                    values.defined() ? values.view(-1) : values});
  return values;
}

void Restoration::carry_out(core::Communicator& communicator, Reader& reader,
                            const std::filesystem::path& path) {
  constexpr std::size_t kMostShown = 20;
  core::SharedFailure failure(communicator, "loading a checkpoint");
  failure.attempt([&] {
    if (objections_.empty()) return;
    if (const std::size_t count = objections_.size(); count > kMostShown) {
      objections_.resize(kMostShown);
      objections_.push_back(fmt::format("and {} more", count - kMostShown));
    }
    fail(
        "{} does not fit this program:\n  {}\nPrepare and register the same things as when it was "
        "saved, in the same order, and then load it.",
        path.string(), fmt::join(objections_, "\n  "));
  });
  failure.raise_if_any();
  reader.verify(wants_);
  reader.read(wants_);
  for (const auto& action : actions_) action();
}

}  // namespace muster::state
