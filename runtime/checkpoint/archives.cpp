#include "runtime/checkpoint/archives.h"

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/Type.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "base/fail.h"
#include "runtime/optim/own_call.h"

namespace muster::state {
namespace {

/// Makes each tensor of the first archive whole, and then what this rank is to have of it.
class ArchiveJoiner {
 public:
  /// One value, as each rank has it.
  using Values = std::vector<c10::IValue>;

  ArchiveJoiner(const torch::optim::Optimizer& optimizer,
                const std::vector<std::vector<HeldPart>>& held)
      : optimizer_(optimizer), held_(held) {
    for (const auto& group : held) all_held_.insert(all_held_.end(), group.begin(), group.end());
  }

  /// LibTorch's layout, in which a parameter's address on each rank is the key of its state.
  void join_states(const Values& states, const Values& groups) {
    for (std::size_t i = 0; i < held_.size(); ++i) {
      const Values group = members(groups, fmt::format("param_groups/{}", i));
      const Owners& parameters = held_[i];
      require(members(group, "params/size")[0].toTensor().item<std::int64_t>() ==
                  std::ssize(parameters),
              "param_groups");
      for (std::size_t j = 0; j < parameters.size(); ++j) {
        const Values keys = members(group, fmt::format("params/{}", j));
        Values found;
        for (std::size_t rank = 0; rank < keys.size(); ++rank) {
          const std::string& key = keys[rank].toStringRef();
          if (has(states[rank], key)) found.push_back(states[rank].toObjectRef().getAttr(key));
        }
        if (found.empty()) continue;
        require(found.size() == keys.size(), "state");
        join(found, "state", {parameters[j]});
      }
    }
  }

  void join(const Values& values, const std::string& name) { join(values, name, all_held_); }

 private:
  using Owners = std::vector<HeldPart>;

  static bool has(const c10::IValue& value, const std::string& name) {
    return value.isObject() && value.toObjectRef().type()->hasAttribute(name);
  }

  Values members(const Values& values, const std::string& name) const {
    Values found;
    for (const c10::IValue& value : values) {
      require(has(value, name), name);
      found.push_back(value.toObjectRef().getAttr(name));
    }
    return found;
  }

  /// `owners` are the parameters that a tensor may belong to.
  void join(const Values& values, const std::string& name, const Owners& owners) {
    const c10::IValue& first = values.front();
    if (first.isTensor()) {
      join_tensors(values, name, owners);
    } else if (first.isObject()) {
      const auto type = first.toObjectRef().type();
      for (std::size_t i = 0; i < type->numAttributes(); ++i) {
        join(members(values, type->getAttributeName(i)), type->getAttributeName(i), owners);
      }
    } else if (first.isList()) {
      for (std::size_t i = 0; i < first.toListRef().size(); ++i) {
        Values items;
        for (const c10::IValue& value : values) items.push_back(value.toListRef().at(i));
        join(items, name, owners);
      }
    } else {
      require(std::ranges::all_of(values, [&](const c10::IValue& other) { return other == first; }),
              name);
    }
  }

  void join_tensors(const Values& values, const std::string& name, const Owners& owners) {
    const at::Tensor& first = values.front().toTensor();
    if (!first.defined() || !joined_.insert(first.unsafeGetTensorImpl()).second) return;
    std::vector<at::Tensor> parts;
    std::int64_t count = 0;
    for (const c10::IValue& value : values) count += parts.emplace_back(value.toTensor()).numel();
    const bool is_flat =
        first.dim() == 1 && !at::isIntegralType(first.scalar_type(), /*includeBool=*/true);
    Owners fitting = owners;
    std::erase_if(fitting, [&](const HeldPart& owner) {
      return c10::multiply_integers(owner.shape) != count;
    });
    at::Tensor whole = first;
    if (is_flat && !fitting.empty()) {
      whole = at::cat(parts);
    } else {
      require(std::ranges::all_of(parts, [&](const at::Tensor& part) { return part.equal(first); }),
              name);
      fitting = owners;
      std::erase_if(fitting,
                    [&](const HeldPart& owner) { return !first.sizes().equals(owner.shape); });
      if (fitting.empty() || first.dim() == 0) return;
    }
    const HeldPart& owner = fitting.front();
    require(std::ranges::count(fitting, owner) == std::ssize(fitting), name);
    first.set_data(
        owner.shard ? whole.reshape(-1).narrow(0, owner.shard->first, owner.shard->second).clone()
                    : whole.view(owner.shape));
  }

  void require(bool holds, const std::string& name) const {
    if (holds) return;
    fail(
        "the state of {} was saved under another sharding, and its '{}' cannot be matched with "
        "these parameters. Resume under that strategy and rank count, or take the weights with "
        "merge-weights",
        c10::demangle(typeid(optimizer_).name()), name);
  }

  const torch::optim::Optimizer& optimizer_;
  const std::vector<Owners>& held_;
  Owners all_held_;
  std::set<const void*> joined_;
};

}  // namespace

at::Tensor archive_of(const torch::optim::Optimizer& optimizer) {
  torch::serialize::OutputArchive archive;
  const detail::OwnCall own_call;
  optimizer.save(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  std::string bytes = std::move(stream).str();
  return at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone();
}

torch::serialize::InputArchive open_archive(const at::Tensor& bytes,
                                            const torch::optim::Optimizer& optimizer) {
  std::optional<c10::Device> device;
  for (const auto& group : optimizer.param_groups()) {
    if (!group.params().empty()) device = group.params().front().device();
  }
  torch::serialize::InputArchive archive;
  archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(), device);
  return archive;
}

torch::serialize::InputArchive reshard_archives(const std::vector<at::Tensor>& bytes,
                                                const torch::optim::Optimizer& optimizer,
                                                const std::vector<std::vector<HeldPart>>& held) {
  std::vector<torch::serialize::InputArchive> archives;
  archives.reserve(bytes.size());
  for (const at::Tensor& one : bytes) archives.push_back(open_archive(one, optimizer));
  const auto values_of = [&](const std::string& key) {
    ArchiveJoiner::Values values;
    for (auto& archive : archives) archive.read(key, values.emplace_back());
    return values;
  };
  ArchiveJoiner joiner(optimizer, held);
  const std::vector<std::string> listed = archives.front().keys();
  std::set<std::string> keys(listed.begin(), listed.end());
  if (keys.contains("state") && keys.contains("param_groups")) {
    joiner.join_states(values_of("state"), values_of("param_groups"));
    keys.erase("state");
    keys.erase("param_groups");
  }
  for (const std::string& key : keys) joiner.join(values_of(key), key);
  return std::move(archives.front());
}

}  // namespace muster::state
