#include "apps/inspect/units.h"

#include <muster/fsdp_units.h>
#include <muster/tensor_file.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>

namespace muster::inspect {
namespace {

std::int64_t count_of(const TensorInfo& tensor) { return c10::multiply_integers(tensor.shape); }

/// What this process has in RAM, without mapped files and shared pages.
std::int64_t private_bytes() {
  std::int64_t size = 0;
  std::int64_t resident = 0;
  std::int64_t shared = 0;
  std::ifstream("/proc/self/statm") >> size >> resident >> shared;
  return (resident - shared) * ::sysconf(_SC_PAGESIZE);
}

bool is_index(const std::string& name) {
  return name.find_first_not_of("0123456789") == std::string::npos;
}

/// Puts 2 before 10.
struct InNumberOrder {
  bool operator()(const std::string& a, const std::string& b) const {
    return a.size() != b.size() ? a.size() < b.size() : a < b;
  }
};

/// The tree of modules that the names of the tensors imply.
struct Outline {
  std::map<std::string, std::unique_ptr<Outline>, InNumberOrder> children;
  std::vector<std::int64_t> counts;

  void add(const TensorInfo& spec) {
    constexpr std::size_t kDeepest = 64;
    std::vector<std::string> path;
    std::istringstream name(spec.name);
    for (std::string part; std::getline(name, part, '.');) {
      if (!part.empty()) path.push_back(part);
    }
    Outline* place = this;
    for (std::size_t i = 0; i + 1 < std::min(path.size(), kDeepest); ++i) {
      std::unique_ptr<Outline>& child = place->children[path[i]];
      if (!child) child = std::make_unique<Outline>();
      place = child.get();
    }
    place->counts.push_back(count_of(spec));
  }

  std::shared_ptr<torch::nn::Module> as_module() const {
    const bool is_list = !children.empty() && std::ranges::all_of(children, [](const auto& child) {
      return is_index(child.first);
    });
    auto made = std::make_shared<torch::nn::Module>(is_list ? "ModuleList" : "Module");
    for (std::size_t i = 0; i < counts.size(); ++i) {
      made->register_parameter(std::to_string(i), at::empty({counts[i]}, at::kMeta), false);
    }
    for (const auto& [name, child] : children) made->register_module(name, child->as_module());
    return made;
  }
};

/// Older checkpoints of decoders hold one for each block. No model trains or even keeps them.
bool is_causal_mask(const TensorInfo& spec) {
  const std::vector<std::int64_t>& shape = spec.shape;
  return spec.name.ends_with(".bias") && shape.size() == 4 && shape[0] == 1 && shape[1] == 1 &&
         shape[2] == shape[3];
}

}  // namespace

nlohmann::json measure_units(const std::filesystem::path& checkpoint) {
  const std::int64_t process_bytes = private_bytes();
  Outline outline;
  std::vector<TensorInfo> weights;
  std::uint64_t buffer_bytes = 0;
  for (const TensorInfo& stored : describe_tensors(checkpoint)) {
    if (is_causal_mask(stored)) continue;
    if (c10::isFloatingType(stored.dtype)) {
      outline.add(weights.emplace_back(stored));
    } else {
      buffer_bytes += count_of(stored) * c10::elementSize(stored.dtype);
    }
  }
  if (weights.empty()) {
    throw Error(checkpoint.string() +
                " holds no floating-point tensors, so it is not a model to train");
  }
  std::vector<std::int64_t> units;
  for (const FsdpUnit& unit : automatic_fsdp_units(outline.as_module())) {
    units.push_back(0);
    for (const at::Tensor& parameter : unit.parameters) units.back() += parameter.numel();
  }
  const std::int64_t root = units.back();
  units.pop_back();
  // A file holds a tied weight once, and a head of its own would have the embedding's shape.
  const TensorInfo& largest = *std::ranges::max_element(weights, {}, count_of);
  return {{"units", units},
          {"root", root},
          {"largest_tensor", count_of(largest)},
          {"may_be_tied", std::ranges::count(weights, largest.shape, &TensorInfo::shape) == 1},
          {"buffer_bytes", buffer_bytes},
          {"process_bytes", process_bytes}};
}

}  // namespace muster::inspect
