#include "models/hub/stored_weights.h"

#include <muster/error.h>

#include <algorithm>
#include <set>

#include "core/io/checkpoint.h"

namespace muster::hub {

namespace fs = std::filesystem;

namespace {

bool has_weight_files(const fs::path& folder) {
  static const std::set<fs::path> extensions = {
      ".safetensors", ".bin",  ".pt",   ".pth", ".pt2", ".ckpt",    ".h5",
      ".msgpack",     ".gguf", ".onnx", ".npz", ".ot",  ".partial", ".incomplete"};
  return std::ranges::any_of(fs::directory_iterator(folder), [](const fs::directory_entry& entry) {
    return extensions.contains(entry.path().extension()) ||
           entry.path().string().ends_with(".index.json");
  });
}

bool have_same_bits(const core::StoredTensor& first, const core::StoredTensor& second) {
  bool same = first.spec.shape == second.spec.shape;
  core::for_each_piece(first.spec.count(), at::kFloat, [&](std::int64_t start, std::int64_t count) {
    if (!same) return;
    const at::Tensor both = at::empty({2, count}, at::kFloat);
    core::read_elements(first, start, both[0]);
    core::read_elements(second, start, both[1]);
    same = both[0].view(at::kInt).equal(both[1].view(at::kInt));
  });
  return same;
}

models::StoredHead head_among(const std::vector<core::StoredTensor>& tensors,
                              const std::string& embedding) {
  const auto ending_in = [&](const std::string& end) {
    return std::ranges::find_if(
        tensors, [&](const core::StoredTensor& stored) { return stored.spec.name.ends_with(end); });
  };
  const auto head = ending_in("lm_head.weight");
  const auto table = ending_in(embedding);
  if (head == tensors.end()) return models::StoredHead::kNone;
  const bool differs = table != tensors.end() && !have_same_bits(*head, *table);
  return differs ? models::StoredHead::kOwn : models::StoredHead::kCopy;
}

c10::ScalarType type_of_matrices(const std::vector<core::StoredTensor>& tensors) {
  std::set<c10::ScalarType> types;
  for (const core::StoredTensor& stored : tensors) {
    if (stored.spec.shape.size() == 2) types.insert(stored.spec.dtype);
  }
  for (const c10::ScalarType type : {c10::kHalf, c10::kBFloat16, c10::kDouble}) {
    if (types.size() == 1 && types.contains(type)) return type;
  }
  return c10::kFloat;
}

}  // namespace

StoredWeights StoredWeights::survey(const fs::path& folder, const std::string& embedding) {
  if (!has_weight_files(folder)) return {};
  try {
    const std::vector<core::StoredTensor> tensors = core::Checkpoint::open(folder).tensors;
    return {.exist = true,
            .head = embedding.empty() ? models::StoredHead::kNone : head_among(tensors, embedding),
            .dtype = type_of_matrices(tensors)};
  } catch (const Error&) {
    // Loading them gives this error again, and a plan needs no weights.
    return {.exist = true};
  }
}

}  // namespace muster::hub
