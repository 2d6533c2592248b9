#include "runtime/replicas/optimizer_check.h"

#include <ATen/ops/scalar_tensor.h>
#include <fmt/ranges.h>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "runtime/optim/optimizer_fields.h"

namespace muster::detail {
namespace {

/// The count of steps, and the most tensors that one of LibTorch's states has.
constexpr std::size_t kStateFields = 4;

/// Empty for options that have none.
std::optional<double> rate_in(const torch::optim::OptimizerOptions& options) {
  try {
    return options.get_lr();
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

/// Always as many, since a rank may lack what another has.
std::vector<at::Tensor> state_fields(torch::optim::Optimizer& optimizer,
                                     const at::Tensor& trained) {
  std::vector<at::Tensor> tensors;
  const auto found = optimizer.state().find(trained.unsafeGetTensorImpl());
  const auto fields = found != optimizer.state().end() ? fields_of(*found->second) : std::nullopt;
  if (fields) {
    tensors.push_back(at::scalar_tensor(fields->step != nullptr ? *fields->step : 0, at::kLong));
    for (const auto& [name, tensor] : fields->tensors) tensors.push_back(*tensor);
  }
  tensors.resize(kStateFields);
  return tensors;
}

}  // namespace

std::vector<std::string> describe_options(const Optimizers& optimizers) {
  std::vector<std::string> lines;
  for (std::size_t number = 0; number < optimizers.size(); ++number) {
    std::vector<torch::optim::OptimizerParamGroup>& groups = optimizers[number]->param_groups();
    for (std::size_t group = 0; group < groups.size(); ++group) {
      const auto add = [&](const char* name, const auto& value) {
        lines.push_back(
            fmt::format("{} = {} in group {} of optimizer {}", name, value, group, number));
      };
      if (!visit_options(groups[group].options(), add).empty()) continue;
      if (const auto rate = rate_in(groups[group].options())) add("lr", *rate);
    }
  }
  return lines;
}

void require_same_options(core::ProcessGroup& process_group,
                          const std::vector<std::string>& lines) {
  try {
    core::require_same(process_group, "the optimizers' options", lines);
  } catch (const Error& error) {
    fail("{}; change them on all ranks alike, from a metric only after reducing it", error.what());
  }
}

void require_same_state(core::ProcessGroup& process_group, core::ProcessGroup& replicas,
                        const Optimizers& optimizers, const std::vector<Replicated>& trained) {
  std::vector<Replicated> tensors;
  for (torch::optim::Optimizer* optimizer : optimizers) {
    for (const auto& [name, tensor] : trained) {
      for (at::Tensor& field : state_fields(*optimizer, tensor)) {
        tensors.push_back({"the optimizer's state for " + name, std::move(field)});
      }
    }
  }
  for (const std::size_t index : find_different(process_group, replicas, tensors)) {
    if (remove_rounding(process_group, replicas, tensors[index])) continue;
    fail(
        "the replicas have drifted apart: {} differs between the ranks, so nothing was saved. "
        "Load, "
        "change and step the optimizer on all ranks alike",
        tensors[index].name);
  }
}

}  // namespace muster::detail
