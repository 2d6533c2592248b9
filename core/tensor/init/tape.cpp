#include "core/tensor/init/tape.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "core/tensor/operator_call.h"
#include "core/tensor/storage.h"
#include "core/torch/default_generators.h"

namespace muster::core {

Tape::View Tape::View::of(std::size_t cell, const at::Tensor& tensor) {
  return {cell, tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset(),
          tensor.scalar_type()};
}

std::size_t Tape::add_cell(std::size_t bytes) {
  cells_.push_back({.bytes = bytes});
  return cells_.size() - 1;
}

void Tape::add_step(Step step) {
  for (const View& result : step.results) cells_[result.cell].writers.push_back(steps_.size());
  if (step.results.empty()) {
    cells_[step.tensors.front().value().cell].writers.push_back(steps_.size());
  }
  steps_.push_back(std::move(step));
}

std::vector<std::size_t> Tape::steps_behind(std::size_t cell) const {
  std::set<std::size_t> needed;
  // Each entry is a cell, and the step before which its contents are wanted.
  std::vector<std::pair<std::size_t, std::size_t>> wanted = {{cell, steps_.size()}};
  while (!wanted.empty()) {
    const auto [wanted_cell, before] = wanted.back();
    wanted.pop_back();
    const auto& writers = cells_[wanted_cell].writers;
    const auto later = std::ranges::lower_bound(writers, before);
    if (later == writers.begin() || !needed.insert(*std::prev(later)).second) continue;
    const std::size_t index = *std::prev(later);
    const Step& step = steps_[index];
    for (std::size_t i = step.overwrites ? 1 : 0; i < step.tensors.size(); ++i) {
      if (const auto& read = step.tensors[i]) wanted.emplace_back(read->cell, index);
    }
  }
  return {needed.begin(), needed.end()};
}

c10::Storage Tape::replay(std::size_t cell) const {
  const NoInterception no_interception;
  const c10::NoGradGuard no_grad;
  std::unordered_map<std::size_t, c10::Storage> memory;
  const auto storage_of = [&](std::size_t index, bool is_overwritten) {
    c10::Storage& storage = memory[index];
    if (!storage) {
      const at::Tensor bytes =
          at::empty({static_cast<std::int64_t>(cells_[index].bytes)}, at::kByte);
      if (!is_overwritten) bytes.zero_();
      storage = bytes.storage();
    }
    return storage;
  };
  const auto tensor_of = [&](const View& view, bool is_overwritten) {
    return make_view(storage_of(view.cell, is_overwritten), view.sizes, view.strides, view.offset,
                     view.dtype);
  };

  for (const std::size_t index : steps_behind(cell)) {
    const Step& step = steps_[index];
    std::size_t next = 0;
    c10::Stack stack = map_tensors(step.arguments, [&](const at::Tensor& recorded) {
      const bool is_overwritten = next == 0 && step.overwrites;
      const std::optional<View>& view = step.tensors[next++];
      return view ? tensor_of(*view, is_overwritten) : recorded;
    });
    Generators generators(step.seed.value_or(0));
    const GeneratorScope seeded(generators);
    step.op.callBoxed(stack);

    for (std::size_t i = 0; i < step.results.size(); ++i) {
      const View& place = step.results[i];
      const at::Tensor& result = stack[i].toTensor();
      if (result.strides() == place.strides && result.scalar_type() == place.dtype &&
          fills_its_storage(result) && result.storage().unique()) {
        memory[place.cell] = result.storage();
      } else {
        tensor_of(place, true).copy_(result);
      }
    }
  }
  return storage_of(cell, false);
}

}  // namespace muster::core
