// Files for LibTorch's own `torch::load`.

#include <c10/util/ScopeExit.h>
#include <muster/accelerator.h>

#include "base/fail.h"
#include "base/file.h"
#include "core/model/saver.h"
#include "core/tensor/init/deferred.h"
#include "runtime/models/torchscript.h"
#include "runtime/optim/archive_scope.h"
#include "runtime/optim/groups.h"
#include "runtime/optim/optimizer_fields.h"
#include "runtime/optim/own_call.h"
#include "runtime/step/training.h"

namespace muster {
namespace {

using torch::serialize::OutputArchive;

/// Collective. On rank 0, the whole tensor on the CPU. On the others, an empty one.
at::Tensor whole_on_rank_0(core::ProcessGroup& ranks, const core::Shard& shard,
                           const at::Tensor& values, at::IntArrayRef shape) {
  const at::Tensor whole = at::empty({ranks.rank() == 0 ? shard.layout.count : 0}, values.dtype());
  std::int64_t filled = 0;
  core::collect_on_rank_0(ranks, "an archive", shard, values, [&](const at::Tensor& piece) {
    whole.narrow(0, filled, piece.numel()).copy_(piece);
    filled += piece.numel();
  });
  return ranks.rank() == 0 ? whole.view(shape) : whole;
}

/// Collective. Rank 0 writes what `make` gives it.
void write_archive(core::ProcessGroup& ranks, const std::filesystem::path& path,
                   const std::function<OutputArchive()>& make) {
  core::SharedFailure failure(ranks, "save_archive()");
  failure.attempt([&] {
    if (ranks.rank() != 0) return;
    if (path.has_parent_path()) make_folders(path.parent_path());
    OutputFile file(path);
    // LibTorch's writer would hide the cause, and throw from a destructor.
    std::exception_ptr error;
    make().save_to([&](const void* bytes, std::size_t count) {
      try {
        if (!error) file.append({static_cast<const std::byte*>(bytes), count});
      } catch (const Error&) {
        error = std::current_exception();
      }
      return count;
    });
    if (error) std::rethrow_exception(error);
    file.publish();
  });
  failure.raise_if_any();
}

OutputArchive empty_archive() {
  return OutputArchive(std::make_shared<torch::jit::CompilationUnit>());
}

/// Collective. The state of all shards, which has values on rank 0. Null if no rank has any.
std::unique_ptr<torch::optim::OptimizerParamState> whole_state(const detail::PreparedModels& models,
                                                               torch::optim::Optimizer& optimizer,
                                                               const at::Tensor& stepped) {
  auto whole = detail::make_state(detail::visit_options(
      optimizer.defaults(), [](const char* /*name*/, const auto& /*field*/) {}));
  const detail::StateFields target = detail::fields_of(*whole).value();
  const auto found = optimizer.state().find(stepped.unsafeGetTensorImpl());
  const bool is_here = found != optimizer.state().end();
  const detail::StateFields own = is_here ? detail::fields_of(*found->second).value() : target;

  // A rank whose shard is empty may lack any of it.
  std::vector<std::int64_t> facts = {is_here ? 1 : 0, own.step != nullptr ? *own.step : 0};
  for (const auto& [name, tensor] : own.tensors) facts.push_back(tensor->defined() ? 1 : 0);
  core::ProcessGroup& ranks = models.process_group();
  ranks.run(core::all_reduce("save_archive()",
                             at::from_blob(facts.data(), {std::ssize(facts)}, at::kLong),
                             Reduction::kMax)
                .between_hosts());
  if (facts[0] == 0) return nullptr;
  if (target.step != nullptr) *target.step = facts[1];
  const at::Tensor& parameter = models.parameter_of(stepped);
  for (std::size_t i = 0; i < own.tensors.size(); ++i) {
    if (facts[2 + i] == 0) continue;
    const at::Tensor& part = *own.tensors[i].second;
    *target.tensors[i].second = whole_on_rank_0(
        ranks, *models.shard_of(parameter),
        part.defined() ? part.to(stepped.options()) : at::zeros_like(stepped), parameter.sizes());
  }
  return whole;
}

}  // namespace

void Accelerator::save_archive(ModuleRef model, const std::filesystem::path& file) {
  detail::PreparedModels& models = training_->models();
  models.before_save(/*with_optimizers=*/false);
  const c10::NoGradGuard no_grad;
  OutputArchive archive = empty_archive();
  {
    // The originals are kept, so that a temporary's address is not taken for a tied weight's.
    std::unordered_map<const void*, std::pair<at::Tensor, at::Tensor>> copies;
    const detail::ArchiveScope scope([&](const at::Tensor& tensor) {
      auto& [original, copy] = copies[tensor.unsafeGetTensorImpl()];
      if (copy.defined()) return copy;
      original = tensor;
      if (const core::Shard* shard = models.shard_of(tensor)) {
        copy = whole_on_rank_0(models.process_group(), *shard, shard->local, tensor.sizes());
      } else {
        // Any other use may be collective, so all ranks make it.
        const at::Tensor values = core::values_of(tensor).detach().to(at::kCPU, false, true);
        copy = is_main_process() ? values : at::empty({0}, values.options());
      }
      return copy.set_requires_grad(tensor.requires_grad());
    });
    (model.script() != nullptr ? *detail::mirror_of(*model.script()) : model.get()).save(archive);
  }
  write_archive(models.process_group(), file, [&] { return std::move(archive); });
}

void Accelerator::save_archive(torch::optim::Optimizer& prepared,
                               const std::filesystem::path& file) {
  torch::optim::Optimizer& optimizer = detail::unwrapped(prepared);
  detail::PreparedModels& models = training_->models();
  if (detail::holds_shards(models, optimizer) && !detail::is_stock(typeid(optimizer))) {
    fail(
        "the shards of this optimizer's state cannot be put together; use Accelerator::save_state");
  }
  models.before_save(/*with_optimizers=*/true);
  const c10::NoGradGuard no_grad;
  std::remove_reference_t<decltype(optimizer.state())> state;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& stepped : group.params()) {
      const core::Shard* shard =
          models.knows(stepped) ? models.shard_of(models.parameter_of(stepped)) : nullptr;
      if (shard == nullptr || !shard->local.is_same(stepped)) continue;
      if (auto whole = whole_state(models, optimizer, stepped)) {
        state[stepped.unsafeGetTensorImpl()] = std::move(whole);
      }
    }
  }
  write_archive(models.process_group(), file, [&] {
    // For the length of its own `save`, the optimizer has the whole states in place of its shards.
    const auto exchange = [&] {
      for (auto& [key, other] : state) {
        std::swap(optimizer.state()[key], other);
        if (!optimizer.state()[key]) optimizer.state().erase(key);
      }
    };
    exchange();
    const auto restore = c10::make_scope_exit(exchange);
    const detail::OwnCall own_call;
    OutputArchive archive = empty_archive();
    optimizer.save(archive);
    return archive;
  });
}

}  // namespace muster
