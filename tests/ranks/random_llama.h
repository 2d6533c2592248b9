#pragma once

#include "tests/oracle/experiment.h"
#include "tests/ranks/harness.h"

namespace muster::test {

/// A Llama with random rows of its own for each reader and step.
struct RandomLlama : LlamaImpl {
  torch::Tensor loss_on_rows(int reader, int step, std::int64_t rows, std::int64_t length) {
    const auto generator = at::detail::createCPUGenerator((100 * step) + reader);
    const torch::Tensor ids =
        torch::randint(kVocabulary, {rows, length + 1}, generator, torch::kLong).to(device());
    const auto [states, weight] = model->head_operands(model->last_states({ids.slice(1, 0, -1)}));
    return linear_cross_entropy(states, weight, ids.slice(1, 1));
  }
};

}  // namespace muster::test
