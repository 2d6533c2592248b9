#include "core/autograd/recompute/draws.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <algorithm>

#include "core/autograd/recompute/provenance.h"
#include "core/tensor/interceptor.h"
#include "core/tensor/storage.h"

namespace muster::core {
namespace {

at::Generator copy_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.clone();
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
  if (!replays) {
    log.of_cpu = copy_of(at::detail::getDefaultCPUGenerator());
    return;
  }
  own_scope_.emplace(own_generators_.emplace(log.of_cpu.clone()));
  for (const auto& [device, state] : log.of_devices) {
    rewound_.emplace_back(at::globalContext().defaultGenerator(device)).set_state(state);
  }
}

void Draws::note_device(c10::Device device) {
  if (replays_ || device.is_cpu() || device.is_meta()) return;
  const at::Generator& generator = at::globalContext().defaultGenerator(device);
  if (rewinds(generator)) return;
  rewound_.push_back(generator);
  const std::scoped_lock lock(rewound_.back().mutex());
  log_.of_devices.emplace_back(device, generator.get_state());
}

bool Draws::rewinds(const at::Generator& generator) const {
  return std::ranges::find(rewound_, generator) != rewound_.end();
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
  if (!outermost->replays_ || source == at::detail::getDefaultCPUGenerator()) {
    source.set_state(copy.get_state());
  }
  return true;
}

}  // namespace muster::core
