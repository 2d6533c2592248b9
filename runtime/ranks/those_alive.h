#pragma once

#include <memory>
#include <vector>

namespace muster::detail {

template <typename T>
std::vector<std::shared_ptr<T>> those_alive(const std::vector<std::weak_ptr<T>>& all) {
  std::vector<std::shared_ptr<T>> alive;
  for (const std::weak_ptr<T>& weak : all) {
    if (auto strong = weak.lock()) alive.push_back(std::move(strong));
  }
  return alive;
}

}  // namespace muster::detail
