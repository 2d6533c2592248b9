#include "tests/placement/plans.h"

#include <muster/device_map.h>
#include <muster/error.h>

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

namespace muster::test {
namespace {

using Json = nlohmann::json;

at::ScalarType dtype_named(const std::string& name) {
  static const std::map<std::string, at::ScalarType> dtypes = {
      {"float32", at::kFloat}, {"float16", at::kHalf}, {"int64", at::kLong}, {"bool", at::kBool}};
  return dtypes.at(name);
}

std::shared_ptr<torch::nn::Module> build(const Json& tree, const std::vector<at::Tensor>& tensors) {
  const auto module = std::make_shared<torch::nn::Module>(tree.at("class").get<std::string>());
  for (const Json& entry : tree.at("parameters")) {
    module->register_parameter(entry[0], tensors.at(entry[1]), /*requires_grad=*/false);
  }
  for (const Json& entry : tree.at("buffers")) {
    module->register_buffer(entry[0], tensors.at(entry[1]));
  }
  for (const Json& entry : tree.at("children")) {
    module->register_module(entry[0], build(entry[1], tensors));
  }
  return module;
}

Json results_for(const Json& request) {
  std::vector<at::Tensor> tensors;
  for (const Json& entry : request.at("tensors")) {
    tensors.push_back(at::empty({entry[0].get<std::int64_t>()},
                                at::device(at::kMeta).dtype(dtype_named(entry[1]))));
  }
  const auto model = build(request.at("model"), tensors);
  PlanOptions options{.max_memory = parse_max_memory(request.at("max_memory").dump()),
                      .no_split_classes = request.at("no_split").get<std::vector<std::string>>(),
                      .offload_buffers = request.at("offload_buffers")};
  if (!request.at("dtype").is_null()) options.dtype = dtype_named(request.at("dtype"));

  Json results = {{"sizes", compute_module_sizes(model, options.dtype)},
                  {"ties", find_tied_parameters(model)}};
  const std::string choice = request.at("choice");
  try {
    for (const auto& [key, place] : make_device_map(model, choice, options)) {
      results["map"][key] = place.str();
    }
  } catch (const Error& error) {
    results["refusal"] = error.what();
  }
  return results;
}

}  // namespace

void print_plans(const std::filesystem::path& cases) {
  std::ifstream lines(cases);
  for (std::string line; std::getline(lines, line);) {
    std::cout << results_for(Json::parse(line)) << '\n';
  }
}

}  // namespace muster::test
