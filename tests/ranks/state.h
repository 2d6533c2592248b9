#pragma once

#include "tests/ranks/toolkit.h"

namespace muster::test {

class ToolkitState : public ToolkitTest {
 protected:
  void train(Twins<Net>& twins, int step) {
    for (int r = 0; r < ranks; ++r) (twins.plain->loss(input(r, step)) / ranks).backward();
    twins.step_plain();
    accelerator.backward(twins.model->loss(input(rank, step)));
    twins.step();
  }

  void on_rank_0(const std::function<void()>& body) {
    accelerator.wait_for_everyone();
    if (rank == 0) body();
    accelerator.wait_for_everyone();
  }
};

}  // namespace muster::test
