#include "runtime/replicas/batch_norms.h"

#include <ATen/ops/batch_norm_native.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>
#include <torch/nn/modules/batchnorm.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "base/fail.h"
#include "core/autograd/backward_hooks.h"
#include "core/torch/interposed.h"
#include "runtime/data/loop_position.h"
#include "runtime/replicas/batch_norm.h"

// Note [One value for each channel]
// A stock module refuses that in training before it calls the operator, though the other ranks have
// more. So its check of the input, which comes first, is interposed. That lets the module take
// itself for evaluating, and the kernel puts it back. See Note [Interposing LibTorch].
namespace muster::detail {

struct BatchNorms::State {
  std::atomic<bool> is_apart = false;
  std::atomic<int> pauses = 0;
  std::atomic<bool> is_in_use = false;
};

namespace {

using OptionalTensor = std::optional<at::Tensor>;

/// A tensor by which a call is known.
struct KnownTensor {
  /// It keeps the address from being used again.
  at::Tensor tensor;
  std::string name;
  core::ProcessGroup* process_group = nullptr;
  std::shared_ptr<BatchNorms::State> owner;
  /// Set for a stock module with no running statistics, whose calls look alike in `eval()`.
  std::weak_ptr<torch::nn::Module> module{};
  /// Set for one with no weight either: its member that was given `tensor`, only to be known by.
  at::Tensor* marked = nullptr;
  std::shared_ptr<std::atomic<bool>> was_synchronised = std::make_shared<std::atomic<bool>>();
};

struct KnownTensors {
  std::mutex mutex;
  std::unordered_map<const void*, KnownTensor> by_address;
};

/// Never destroyed: operators may still run while the process exits.
KnownTensors& known_tensors() {
  static auto* const instance = new KnownTensors;
  return *instance;
}

std::optional<KnownTensor> find_known(const BatchNormCall& call) {
  const std::scoped_lock lock(known_tensors().mutex);
  for (const at::Tensor* tensor : {&call.running_mean, &call.weight, &call.bias}) {
    const auto found = known_tensors().by_address.find(tensor->unsafeGetTensorImpl());
    if (found != known_tensors().by_address.end()) return found->second;
  }
  return std::nullopt;
}

bool is_synchronised_now(const KnownTensor& known) {
  const auto module = known.module.lock();
  return c10::GradMode::is_enabled() && (!module || module->is_training()) &&
         !known.owner->is_apart && known.owner->pauses == 0;
}

/// Puts the module back into training, and returns the momentum of its call. Mostly it is empty.
thread_local std::function<double()> resume_training;

/// See Note [One value for each channel].
template <typename Stock>
void admit_one_value(Stock& norm, const at::Tensor& input) {
  if (input.numel() != input.size(1) || !norm.is_training()) return;
  const auto known = find_known({input, norm.weight, norm.bias, norm.running_mean, {}});
  if (!known || !is_synchronised_now(*known)) return;
  const bool is_tracking = norm.options.track_running_stats();
  double momentum = norm.options.momentum().value_or(0);
  if (is_tracking) {
    norm.num_batches_tracked += 1;
    if (!norm.options.momentum()) momentum = 1 / norm.num_batches_tracked.template item<double>();
    // The call will not show that it changes these, which a checkpointed block must know.
    for (const at::Tensor* running : {&norm.running_mean, &norm.running_var}) {
      running->variable_data().mul_(1);
    }
  }
  norm.eval();
  norm.options.track_running_stats(true);
  resume_training = [&norm, is_tracking, momentum] {
    norm.train();
    norm.options.track_running_stats(is_tracking);
    return momentum;
  };
}

template <typename Stock>
void check_input_of(Stock& norm, const at::Tensor& input, const char* symbol) {
  static auto* const libtorchs = core::original<void(Stock*, const at::Tensor&)>(symbol);
  libtorchs(&norm, input);
  admit_one_value(norm, input);
}

at::Tensor batch_norm_kernel(const at::Tensor& input, const OptionalTensor& weight,
                             const OptionalTensor& bias, const OptionalTensor& running_mean,
                             const OptionalTensor& running_var, bool training, double momentum,
                             double eps, bool cudnn_enabled) {
  if (resume_training) {
    momentum = std::exchange(resume_training, nullptr)();
    training = true;
  }
  const at::Tensor none;
  BatchNormCall call{input,
                     weight.value_or(none),
                     bias.value_or(none),
                     running_mean.value_or(none),
                     running_var.value_or(none),
                     momentum,
                     eps};
  const auto known = training ? find_known(call) : std::nullopt;
  if (known && known->marked != nullptr) call.running_mean.reset();
  if (!known || !is_synchronised_now(*known)) {
    return at::native::batch_norm(input, weight, bias, call.running_mean, running_var, training,
                                  momentum, eps, cudnn_enabled);
  }
  if (core::in_backward_pass() && !*known->was_synchronised) {
    fail(
        "the batch norm with '{}' is computed again in the backward pass, but had gradients off "
        "the first time, and so used this rank's rows alone; call its block through "
        "muster::checkpoint, or prepare the model with sync_batch_norm = false",
        known->name);
  }
  *known->was_synchronised = true;
  known->owner->is_in_use = true;
  const std::optional<LoopPosition> loop = training_loop(*known->process_group);
  const bool only_fills = loop && loop->share && loop->share->own_examples == 0;
  return synchronised_batch_norm(call, {known->process_group, known->name, !only_fills});
}

void register_batch_norm_kernel() {
  [[maybe_unused]] static const torch::Library* const registration = [] {
    using Key = c10::DispatchKey;
    auto* library = new torch::Library(torch::Library::IMPL, "aten", {}, __FILE__, __LINE__);
    // Inference mode goes past autograd's keys, and must lose a mark too.
    for (const Key key : {Key::AutogradCPU, Key::AutogradCUDA, Key::AutogradPrivateUse1, Key::CPU,
                          Key::CUDA, Key::PrivateUse1}) {
      library->impl("batch_norm", torch::dispatch(key, &batch_norm_kernel));
    }
    return library;
  }();
}

/// Call it with the lock.
template <typename Stock>
void note_if_untracked(const std::shared_ptr<torch::nn::Module>& module, KnownTensor known) {
  auto* norm = dynamic_cast<Stock*>(module.get());
  if (norm == nullptr || norm->running_mean.defined()) return;
  known.module = module;
  if (norm->weight.defined()) {
    known.tensor = norm->weight;
  } else {
    known.tensor = norm->running_mean = at::empty({0}, at::device(known.process_group->device()));
    known.marked = &norm->running_mean;
  }
  const void* address = known.tensor.unsafeGetTensorImpl();
  known_tensors().by_address[address] = std::move(known);
}

}  // namespace

BatchNorms::BatchNorms() : state_(std::make_shared<State>()) {}
BatchNorms::~BatchNorms() { clear(); }

void BatchNorms::add(core::ProcessGroup& process_group, const torch::nn::Module& model,
                     const core::NamedTensors& named_tensors) {
  register_batch_norm_kernel();
  const std::scoped_lock lock(known_tensors().mutex);
  for (const core::ModelTensor& entry : named_tensors.tensors) {
    if (entry.tensor.dim() != 1) continue;
    known_tensors().by_address[entry.tensor.unsafeGetTensorImpl()] = {entry.tensor, entry.name(),
                                                                      &process_group, state_};
  }
  const bool is_owned = !model.weak_from_this().expired();
  for (const auto& item : model.named_modules("", /*include_self=*/is_owned)) {
    const KnownTensor known{{}, item.key(), &process_group, state_};
    note_if_untracked<torch::nn::BatchNorm1dImpl>(item.value(), known);
    note_if_untracked<torch::nn::BatchNorm2dImpl>(item.value(), known);
    note_if_untracked<torch::nn::BatchNorm3dImpl>(item.value(), known);
  }
}

void BatchNorms::clear() {
  const std::scoped_lock lock(known_tensors().mutex);
  std::erase_if(known_tensors().by_address, [&](const auto& entry) {
    const KnownTensor& known = entry.second;
    if (known.owner != state_) return false;
    if (const auto alive = known.module.lock(); alive && known.marked != nullptr) {
      known.marked->reset();
    }
    return true;
  });
  state_->is_in_use = false;
}

void BatchNorms::set_apart(bool is_apart) { state_->is_apart = is_apart; }
bool BatchNorms::are_in_use() const { return state_->is_in_use; }

std::shared_ptr<void> BatchNorms::pause() {
  ++state_->pauses;
  return {nullptr, [state = state_](void* /*unused*/) { --state->pauses; }};
}

}  // namespace muster::detail

void torch::nn::BatchNorm1dImpl::_check_input_dim(const Tensor& input) {
  muster::detail::check_input_of(*this, input,
                                 "_ZN5torch2nn15BatchNorm1dImpl16_check_input_dimERKN2at6TensorE");
}

void torch::nn::BatchNorm2dImpl::_check_input_dim(const Tensor& input) {
  muster::detail::check_input_of(*this, input,
                                 "_ZN5torch2nn15BatchNorm2dImpl16_check_input_dimERKN2at6TensorE");
}

void torch::nn::BatchNorm3dImpl::_check_input_dim(const Tensor& input) {
  muster::detail::check_input_of(*this, input,
                                 "_ZN5torch2nn15BatchNorm3dImpl16_check_input_dimERKN2at6TensorE");
}
