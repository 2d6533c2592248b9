#include "runtime/state/archives.h"

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/Type.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "runtime/optim/own_call.h"
#include "settings/fail.h"

namespace muster::state {
namespace {

/// Makes the tensors of the first rank's archive whole, in place.
class ArchiveJoiner {
 public:
  /// One value, as each rank has it.
  using Values = std::vector<c10::IValue>;

  explicit ArchiveJoiner(const torch::optim::Optimizer& optimizer) : optimizer_(optimizer) {
    for (const auto& group : optimizer.param_groups()) {
      for (const at::Tensor& parameter : group.params()) shapes_.insert(parameter.sizes().vec());
    }
  }

  /// LibTorch's layout, in which a parameter's address on each rank is the key of its state.
  void join_states(const Values& states, const Values& groups) {
    for (std::size_t i = 0; i < optimizer_.param_groups().size(); ++i) {
      const Values group = members(groups, fmt::format("param_groups/{}", i));
      const std::vector<at::Tensor>& parameters = optimizer_.param_groups()[i].params();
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
        join(found, "state", {parameters[j].sizes().vec()});
      }
    }
  }

  void join(const Values& values, const std::string& name) { join(values, name, shapes_); }

 private:
  using Shapes = std::set<std::vector<std::int64_t>>;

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

  /// `shapes` are those of the parameters that a tensor may belong to.
  void join(const Values& values, const std::string& name, const Shapes& shapes) {
    const c10::IValue& first = values.front();
    if (first.isTensor()) {
      join_tensors(values, name, shapes);
    } else if (first.isObject()) {
      const auto type = first.toObjectRef().type();
      for (std::size_t i = 0; i < type->numAttributes(); ++i) {
        join(members(values, type->getAttributeName(i)), type->getAttributeName(i), shapes);
      }
    } else if (first.isList()) {
      for (std::size_t i = 0; i < first.toListRef().size(); ++i) {
        Values items;
        for (const c10::IValue& value : values) items.push_back(value.toListRef().at(i));
        join(items, name, shapes);
      }
    } else {
      require(std::ranges::all_of(values, [&](const c10::IValue& other) { return other == first; }),
              name);
    }
  }

  void join_tensors(const Values& values, const std::string& name, const Shapes& shapes) {
    const at::Tensor& first = values.front().toTensor();
    if (!first.defined() || !joined_.insert(first.unsafeGetTensorImpl()).second) return;
    std::vector<at::Tensor> parts;
    std::int64_t count = 0;
    for (const c10::IValue& value : values) count += parts.emplace_back(value.toTensor()).numel();
    Shapes fitting = shapes;
    std::erase_if(fitting,
                  [&](const auto& shape) { return c10::multiply_integers(shape) != count; });
    if (first.dim() == 1 && !at::isIntegralType(first.scalar_type(), /*includeBool=*/true) &&
        !fitting.empty()) {
      require(fitting.size() == 1, name);
      first.set_data(at::cat(parts).view(*fitting.begin()));
    } else {
      require(std::ranges::all_of(parts, [&](const at::Tensor& part) { return part.equal(first); }),
              name);
    }
  }

  void require(bool holds, const std::string& name) const {
    if (holds) return;
    fail(
        "the checkpoint has the state of {} in shards, and its '{}' does not make up that of these "
        "parameters; take the weights with merge-weights, and start with a new optimizer",
        c10::demangle(typeid(optimizer_).name()), name);
  }

  const torch::optim::Optimizer& optimizer_;
  Shapes shapes_;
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

torch::serialize::InputArchive join_archives(const std::vector<at::Tensor>& bytes,
                                             const torch::optim::Optimizer& optimizer) {
  std::vector<torch::serialize::InputArchive> archives;
  archives.reserve(bytes.size());
  for (const at::Tensor& one : bytes) archives.push_back(open_archive(one, optimizer));
  const auto values_of = [&](const std::string& key) {
    ArchiveJoiner::Values values;
    for (auto& archive : archives) archive.read(key, values.emplace_back());
    return values;
  };
  ArchiveJoiner joiner(optimizer);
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
