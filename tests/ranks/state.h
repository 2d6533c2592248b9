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

  /// Without the file that locks it.
  static std::vector<std::string> names_on(const std::filesystem::path& directory) {
    std::vector<std::string> names = names_in(directory);
    std::erase(names, ".muster-lock");
    return names;
  }

  /// A load locks its folder, so jobs that run at once cannot share a fixture.
  std::filesystem::path copy_of(const std::filesystem::path& fixture) {
    std::filesystem::path copy = folder() / "copy";
    on_rank_0(
        [&] { std::filesystem::copy(fixture, copy, std::filesystem::copy_options::recursive); });
    return copy;
  }

  void on_rank_0(const std::function<void()>& body) {
    accelerator.wait_for_everyone();
    if (rank == 0) body();
    accelerator.wait_for_everyone();
  }
};

}  // namespace muster::test
