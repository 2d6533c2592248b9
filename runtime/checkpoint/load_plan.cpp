#include "runtime/checkpoint/load_plan.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/tensor/views.h"
#include "core/text.h"
#include "runtime/checkpoint/parts.h"
#include "runtime/ranks/job.h"

namespace muster::state {

std::string LoadPlan::describe_other_ranks() const {
  if (manifest_.ranks != job_.membership.size) {
    return fmt::format("{} ranks and this job has {}", manifest_.ranks, job_.membership.size);
  }
  for (const auto& [axis, here] : {std::pair("pp", job_.settings.pp_size),
                                   {"cp", job_.settings.cp_size},
                                   {"tp", job_.settings.tp_size}}) {
    const int saved =
        value_as<int>(manifest_.state.value(fmt::format("{}_size", axis), nlohmann::json(1)));
    if (saved != here) return fmt::format("--{}-size {} and this job has {}", axis, saved, here);
  }
  return "";
}

const SavedTensor* LoadPlan::find(const std::string& part, const std::string& name) {
  const SavedPart& tensors = manifest_.part(part);
  if (const auto found = tensors.find(name); found != tensors.end()) return &found->second;
  object(part == kRanksPart ? fmt::format("it lacks '{}'", name)
                            : fmt::format("its {} lacks '{}'", part, name));
  return nullptr;
}

const SavedTensor* LoadPlan::find_fitting(const std::string& part, const std::string& name,
                                          at::IntArrayRef shape, at::ScalarType dtype) {
  const SavedTensor* saved = find(part, name);
  if (saved == nullptr) return nullptr;
  const bool converts =
      saved->dtype == dtype || (at::isFloatingType(saved->dtype) && at::isFloatingType(dtype));
  if (saved->shape == shape && converts) return saved;
  object(fmt::format("'{}' of its {} is {} {}, and here {} {}", name, part,
                     core::dtype_text(saved->dtype), core::shape_text(saved->shape),
                     core::dtype_text(dtype), core::shape_text(shape)));
  return nullptr;
}

void LoadPlan::fill(const std::string& part, const std::string& name, at::IntArrayRef shape,
                    const at::Tensor& values, const core::Shard* shard) {
  const SavedTensor* saved = find_fitting(part, name, shape, values.scalar_type());
  if (saved == nullptr) return;
  at::Tensor dense = values.detach();
  if (!dense.is_contiguous()) {
    dense = at::empty(values.sizes(), values.options());
    afterwards([=] { core::copy_into(values.detach(), dense); });
  }
  const core::Range all{0, c10::multiply_integers(shape)};
  fills_.push_back({saved,
                    [=](int rank) {
                      return shard != nullptr ? shard->layout.span_of(shard->layout.part_of(rank))
                                              : all;
                    },
                    dense.view(-1), shard});
}

at::Tensor LoadPlan::fetch(const std::string& name, const std::function<bool(int)>& is_for) {
  const SavedTensor* saved = find(kRanksPart, name);
  if (saved == nullptr) return {};
  const at::Tensor values = is_for(rank_) ? at::empty(saved->shape, saved->dtype) : at::Tensor();
  const std::int64_t count = c10::multiply_integers(saved->shape);
  fetches_.push_back({saved, [=](int rank) { return core::Range{0, is_for(rank) ? count : 0}; },
                      values.defined() ? values.view(-1) : values});
  return values;
}

at::Tensor LoadPlan::fetch_like(const std::string& name, const at::Tensor& like,
                                const std::function<bool(int)>& is_for) {
  const bool fits = find_fitting(kRanksPart, name, like.sizes(), like.scalar_type()) != nullptr;
  return fits ? fetch(name, is_for) : at::Tensor();
}

void LoadPlan::carry_out(core::ProcessGroup& process_group, Reader& reader,
                         const std::filesystem::path& path) {
  constexpr std::size_t kMaxShown = 20;
  core::SharedFailure failure(process_group, "loading a checkpoint");
  failure.attempt([&] {
    if (objections_.empty()) return;
    if (const std::size_t count = objections_.size(); count > kMaxShown) {
      objections_.resize(kMaxShown);
      objections_.push_back(fmt::format("and {} more", count - kMaxShown));
    }
    fail(
        "{} does not fit this program:\n  {}\nPrepare and register the same things as when it was "
        "saved, in the same order, and then load it.",
        path.string(), fmt::join(objections_, "\n  "));
  });
  failure.raise_if_any();
  reader.verify(fetches_);
  reader.verify(fills_);
  reader.read(fetches_);
  for (const auto& trial : trials_) failure.attempt(trial);
  failure.raise_if_any();
  reader.read(fills_);
  for (const auto& action : actions_) action();
}

}  // namespace muster::state
