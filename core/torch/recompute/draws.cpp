#include "core/torch/recompute/draws.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <algorithm>
#include <cstring>

#include "core/torch/interceptor.h"
#include "core/torch/recompute/provenance.h"
#include "core/torch/storage.h"

namespace muster::core {
namespace {

at::Tensor generator_state(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_generator_state(at::Generator generator, const at::Tensor& state) {
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

/// Whether nothing has been drawn since it was given its seed.
bool is_freshly_seeded(const at::Generator& generator) {
  const at::Tensor state = generator_state(generator);
  const at::Tensor fresh = at::detail::createCPUGenerator(generator.current_seed()).get_state();
  return std::memcmp(state.const_data_ptr(), fresh.const_data_ptr(), fresh.nbytes()) == 0;
}

std::optional<std::size_t> generator_position(const OperatorCall& call) {
  const auto& formal = call.op().schema().arguments();
  const auto found = std::ranges::find_if(formal, [](const c10::Argument& argument) {
    const auto* optional = argument.type()->castRaw<c10::OptionalType>();
    const c10::TypePtr& type = optional != nullptr ? optional->getElementType() : argument.type();
    return type->kind() == c10::TypeKind::GeneratorType;
  });
  if (found == formal.end()) return std::nullopt;
  return static_cast<std::size_t>(found - formal.begin());
}

/// Whether the operator's kernel can run while its hollow tensors are left to its own operators.
bool can_be_taken_apart(const OperatorCall& call) {
  bool has_hollow = false;
  call.for_each_tensor([&](const at::Tensor& tensor, bool /*is_written*/) {
    has_hollow |= provider_of(tensor) != nullptr;
  });
  const c10::OperatorHandle& op = call.op();
  return !has_hollow || (call.name().starts_with("aten::") &&
                         (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
                          op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd)));
}

/// Filling a hollow tensor may draw too, and so must not wait until the generator is locked.
std::vector<c10::IValue> with_reads_filled(const OperatorCall& call) {
  std::vector<c10::IValue> arguments(call.arguments().begin(), call.arguments().end());
  if (call.needs() != OperatorCall::Needs::kValues) return arguments;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isTensor() && provider_of(arguments[i].toTensor()) && !call.writes_to(i)) {
      arguments[i] = arguments[i].toTensor().clone();
    }
  }
  return arguments;
}

}  // namespace

c10::Device device_of(const OperatorCall& call) {
  for (const c10::IValue& argument : call.arguments()) {
    if (argument.isDevice() && !argument.toDevice().is_cpu()) return argument.toDevice();
  }
  c10::Device device = c10::kCPU;
  call.for_each_tensor([&](const at::Tensor& tensor, bool /*is_written*/) {
    if (device.is_cpu()) device = tensor.device();
  });
  return device;
}

bool may_draw(const OperatorCall& call) {
  if (!call.name().starts_with("aten::")) return true;
  if (!call.op().hasTag(at::Tag::nondeterministic_seeded)) return false;
  for (const char* name : {"dropout", "dropout_p"}) {
    if (const auto position = call.op().schema().argumentIndexWithName(name)) {
      const c10::IValue& rate = call.arguments()[static_cast<std::size_t>(*position)];
      return !rate.isDouble() || rate.toDouble() != 0;
    }
  }
  return true;
}

Draws::Draws(DrawLog& log, Draws* outer, bool replays)
    : log_(log), outer_(outer), replays_(replays) {
  if (!replays) return;
  present_of_cpu_ = generator_state(at::detail::getDefaultCPUGenerator());
  for (const auto& [generator, state] : log.of_devices) {
    present_.emplace_back(generator, generator_state(generator));
    set_generator_state(generator, state);
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): the states are those that the generators gave.
Draws::~Draws() {
  if (!replays_) return;
  for (const auto& [generator, state] : present_) set_generator_state(generator, state);
  // The block has called `manual_seed`.
  const at::Generator& of_cpu = at::detail::getDefaultCPUGenerator();
  if (is_freshly_seeded(of_cpu)) set_generator_state(of_cpu, present_of_cpu_);
}

void Draws::note_device(c10::Device device) {
  if (replays_ || device.is_cpu() || device.is_meta() ||
      std::ranges::find(devices_, device) != devices_.end()) {
    return;
  }
  devices_.push_back(device);
  const at::Generator& generator = at::globalContext().defaultGenerator(device);
  if (!rewinds(generator)) log_.of_devices.emplace_back(generator, generator_state(generator));
}

bool Draws::rewinds(const at::Generator& generator) const {
  return std::ranges::any_of(log_.of_devices,
                             [&](const auto& entry) { return entry.first == generator; });
}

bool Draws::take(OperatorCall& call) {
  if (!may_draw(call) || device_of(call).is_meta()) return false;
  if (const auto position = generator_position(call)) return draw_on_copy(call, *position);
  if (!device_of(call).is_cpu() || !can_be_taken_apart(call)) return false;
  call.decompose();
  return true;
}

at::Generator Draws::next_copy(std::size_t key) {
  const auto copies = log_.copies.find(key);
  std::size_t& used = copies_used_[key];
  if (copies == log_.copies.end() || used == copies->second.size()) return {};
  return copies->second[used++].clone();
}

bool Draws::draw_on_copy(OperatorCall& call, std::size_t position) {
  const c10::IValue& given = call.arguments()[position];
  at::Generator source = given.isGenerator() && given.toGenerator().defined()
                             ? given.toGenerator()
                             : at::globalContext().defaultGenerator(device_of(call));
  const std::size_t key = call_hash(call, layout_hash);
  Draws* outermost = this;
  while (outermost->outer_ != nullptr) outermost = outermost->outer_;
  at::Generator copy = outermost->replays_ ? outermost->next_copy(key) : at::Generator();
  if (!copy.defined() && rewinds(source)) return false;

  const HandlerScope plain(nullptr);
  std::vector<c10::IValue> arguments = with_reads_filled(call);
  // Held throughout, as the operator itself would hold it.
  const std::scoped_lock lock(source.mutex());
  if (!copy.defined()) copy = source.clone();
  for (const Draws* each = this; each != nullptr && !each->replays_; each = each->outer_) {
    each->log_.copies[key].push_back(copy.clone());
  }
  arguments[position] = copy;
  call.restart(std::move(arguments));
  if (!outermost->replays_) source.set_state(copy.get_state());
  return true;
}

}  // namespace muster::core
