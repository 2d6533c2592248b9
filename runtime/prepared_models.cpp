#include "runtime/prepared_models.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/nn/modules/embedding.h>

#include <algorithm>

#include "core/model/loader.h"
#include "core/text.h"
#include "core/torch/cpu_allocator.h"
#include "core/torch/interceptor.h"
#include "core/torch/storage.h"
#include "ddp/ddp.h"
#include "fsdp/fsdp.h"
#include "settings/fail.h"

namespace muster::detail {
namespace {

/// Collective. Gives all ranks the values that rank 0 has, in one broadcast.
void broadcast_buffers(core::Communicator& communicator, const std::vector<at::Tensor>& buffers) {
  std::vector<std::int64_t> offsets = {0};
  for (const at::Tensor& buffer : buffers) {
    offsets.push_back(offsets.back() +
                      core::aligned_count(buffer.numel() * buffer.element_size(), at::kByte));
  }
  if (offsets.back() == 0) return;
  const at::Tensor packed = communicator.allocate(offsets.back(), at::kByte);
  const auto part = [&](std::size_t i) {
    const at::Tensor& buffer = buffers[i];
    const at::Tensor bytes = packed.narrow(0, offsets[i], buffer.numel() * buffer.element_size());
    return bytes.view(buffer.scalar_type()).view(buffer.sizes());
  };
  const bool sends = communicator.rank() == 0;
  for (std::size_t i = 0; sends && i < buffers.size(); ++i) part(i).copy_(buffers[i]);
  communicator.run(core::broadcast("sharing rank 0's buffers", packed, 0));
  // Behind autograd's back: a graph that is still to be run may have saved these buffers.
  for (std::size_t i = 0; !sends && i < buffers.size(); ++i) {
    core::copy_into(buffers[i].variable_data(), part(i));
  }
}

/// It rescales the rows that it looks up, in place, and each rank looks up other ones.
void refuse_max_norm(const torch::nn::Module& module, const std::string& path) {
  const auto* single = module.as<torch::nn::Embedding>();
  const auto* bag = module.as<torch::nn::EmbeddingBag>();
  if ((single != nullptr && single->options.max_norm()) ||
      (bag != nullptr && bag->options.max_norm())) {
    fail(
        "the embedding at {} has max_norm, which would change its weight differently on each rank; "
        "call renorm_() on the whole weight after each step instead",
        path);
  }
  for (const auto& child : module.named_children()) {
    refuse_max_norm(*child.value(), path + "." + child.key());
  }
}

}  // namespace

/// A strategy, connected to autograd.
class PreparedModels::Model final : public core::BackwardListener {
 public:
  Model(core::Communicator& communicator, std::shared_ptr<core::Strategy> strategy,
        const std::vector<at::Tensor>& parameters, std::vector<at::Tensor> shared_buffers)
      : communicator_(communicator),
        strategy_(std::move(strategy)),
        shared_buffers_(std::move(shared_buffers)),
        hooks_(parameters, *this) {}

  core::Communicator& communicator() const { return communicator_; }
  core::Strategy& strategy() const { return *strategy_; }
  core::BackwardHooks& hooks() { return hooks_; }

  void backward_started() override { strategy_->backward_started(); }
  void gradients_expected(const std::vector<std::size_t>& parameters) override {
    strategy_->gradients_expected(parameters);
  }
  void gradient_arrived(std::size_t parameter, const at::Tensor& gradient) override {
    strategy_->gradient_arrived(parameter, gradient);
  }
  void backward_finished() override {
    strategy_->backward_finished();
    broadcast_buffers(communicator_, shared_buffers_);
  }

 private:
  core::Communicator& communicator_;
  std::shared_ptr<core::Strategy> strategy_;
  std::vector<at::Tensor> shared_buffers_;
  core::BackwardHooks hooks_;
};

PreparedModels::PreparedModels(Job& job) : job_(job) {}
PreparedModels::~PreparedModels() = default;

bool PreparedModels::is_prepared(const core::Inventory& inventory,
                                 const PrepareOptions& options) const {
  const auto is_known = [&](const core::ModelTensor& entry) {
    return known_.contains(entry.tensor.unsafeGetTensorImpl());
  };
  const auto known = std::ranges::find_if(inventory.tensors, is_known);
  if (known == inventory.tensors.end()) return false;
  const auto is_new = [&](const core::ModelTensor& entry) {
    return entry.is_parameter && !is_known(entry);
  };
  if (std::ranges::any_of(inventory.tensors, is_new)) {
    fail(
        "'{}' belongs to a model that is prepared already; register models that share parameters "
        "in one parent module, and prepare that",
        known->name());
  }
  if (!options.weights.empty()) {
    fail(
        "the model is prepared already, so {} was not loaded; give the weights to the first "
        "prepare()",
        options.weights.string());
  }
  return true;
}

void PreparedModels::add(const torch::nn::Module& module, const PrepareOptions& options) {
  const core::Inventory inventory(module);
  if (is_prepared(inventory, options)) return;
  const Settings& settings = job_.settings;
  if (settings.use_fsdp && c10::InferenceMode::is_enabled()) {
    fail("under FSDP, call prepare() outside InferenceMode; the model can then be used inside it");
  }
  if (communicator().size() > 1) refuse_max_norm(module, "model");
  if (settings.use_fsdp) core::intercept_this_thread();
  const core::NoInterception own_operators;
  const c10::NoGradGuard no_grad;

  core::require_same(communicator(), "the model", inventory.describe());
  const std::size_t number = job_.model_communicators.size() + 1;
  core::Communicator& own = job_.model_communicators.emplace_back(
      communicator(), number > 1 ? fmt::format(", for model {}", number) : "");
  core::WeightLoader loader(own, inventory, options);
  std::shared_ptr<core::Strategy> strategy;
  if (settings.use_fsdp) {
    strategy = fsdp::make_strategy(own, inventory, fsdp::plan_units(module, settings), loader);
  } else if (own.size() > 1) {
    const auto bucket_bytes = static_cast<std::size_t>(settings.ddp_bucket_cap_mib * (1 << 20));
    strategy = ddp::make_strategy(own, inventory.parameters, bucket_bytes);
  }
  std::vector<at::Tensor> shared_buffers;
  for (const core::ModelTensor& entry : inventory.tensors) {
    if (!entry.is_parameter || !settings.use_fsdp) loader.load_whole(entry);
    if (!entry.is_parameter && options.broadcast_buffers && own.size() > 1) {
      shared_buffers.push_back(entry.tensor);
    }
  }
  loader.finish();
  if (!settings.use_fsdp && !own.device().is_cpu()) {
    // Its tensors are there already, but a module may do more: an RNN packs its weights for cuDNN.
    const_cast<torch::nn::Module&>(module).to(own.device());
  }
  // What loading freed is of other sizes than training will ask for.
  core::trim_cpu_allocator();

  for (const at::Tensor& parameter : inventory.parameters) {
    known_.emplace(parameter.unsafeGetTensorImpl(), parameter);
    if (const core::Shard* shard = strategy ? strategy->shard_of(parameter) : nullptr) {
      known_.emplace(shard->local.unsafeGetTensorImpl(), parameter);
    }
  }
  if (strategy) {
    models_.push_back(std::make_unique<Model>(own, std::move(strategy), inventory.parameters,
                                              std::move(shared_buffers)));
  }
}

void PreparedModels::clear() {
  models_.clear();
  known_.clear();
  core::trim_cpu_allocator();
}

void PreparedModels::backward(const at::Tensor& loss, bool retain_graph) {
  if (models_.empty() && communicator().size() > 1) {
    fail(
        "this Accelerator has no prepared model, so backward() would share no gradients and the "
        "ranks would train apart; call prepare() on the model first");
  }
  std::vector<std::shared_ptr<void>> passes;
  passes.reserve(models_.size());
  for (const auto& model : models_) passes.push_back(model->hooks().start());
  loss.backward({}, retain_graph);
  for (const auto& model : models_) model->hooks().finish();
}

const core::Shard* PreparedModels::shard_of(const at::Tensor& tensor) const {
  for (const auto& model : models_) {
    if (const core::Shard* shard = model->strategy().shard_of(tensor)) return shard;
  }
  return nullptr;
}

core::Communicator& PreparedModels::communicator_for(const core::Inventory& inventory) const {
  for (const auto& model : models_) {
    const auto is_its = [&](const at::Tensor& parameter) {
      return model->strategy().shard_of(parameter) != nullptr;
    };
    if (std::ranges::any_of(inventory.parameters, is_its)) return model->communicator();
  }
  return communicator();
}

at::Tensor PreparedModels::trained_tensor(const at::Tensor& parameter) const {
  if (!known_.contains(parameter.unsafeGetTensorImpl())) {
    fail(
        "a parameter of shape {} belongs to no prepared model, so its gradient would not be shared "
        "among the ranks; register it in a module, and prepare that first",
        core::shape_text(parameter.sizes()));
  }
  const core::Shard* shard = shard_of(parameter);
  return shard != nullptr ? shard->local : parameter;
}

void PreparedModels::settle_gradients() {
  for (const auto& model : models_) model->strategy().settle_gradients();
}

void PreparedModels::note_step(const std::vector<at::Tensor>& trained) {
  for (const at::Tensor& tensor : trained) {
    core::mark_changed(tensor);
    core::mark_changed(known_.at(tensor.unsafeGetTensorImpl()));
  }
  const core::NoInterception own_operators;
  for (const auto& model : models_) model->strategy().settle_weights();
}

std::vector<std::shared_ptr<void>> PreparedModels::hold(const std::vector<at::Tensor>& parameters) {
  std::vector<std::shared_ptr<void>> holds;
  for (const at::Tensor& parameter : parameters) {
    for (const auto& model : models_) holds.push_back(model->strategy().hold(parameter));
  }
  return holds;
}

}  // namespace muster::detail
