#include "core/comm/mesh.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/fail.h"

namespace muster::core {

Mesh::Mesh(ProcessGroup& all, std::vector<Axis> axes) : all_(&all), axes_(std::move(axes)) {
  int left = all.size();
  for (const Axis& axis : axes_) {
    if (std::ranges::count(axes_, axis.name, &Axis::name) > 1) {
      fail("the device mesh {} has two axes called '{}'; give each its own name", text(),
           axis.name);
    }
    left = axis.size > 0 && left % axis.size == 0 ? left / axis.size : 0;
  }
  if (left != 1) {
    fail("the device mesh {} does not fit {} ranks; its sizes must multiply to that", text(),
         all.size());
  }
}

ProcessGroup& Mesh::group(const std::vector<std::string_view>& along) const {
  for (const std::string_view name : along) {
    if (std::ranges::none_of(axes_, [&](const Axis& axis) { return axis.name == name; })) {
      fail("the device mesh {} has no axis called '{}'", text(), name);
    }
  }
  std::vector<int> ranks = {0};
  int stride = all_->size();
  for (const Axis& axis : axes_) {
    stride /= axis.size;
    const bool varies = std::ranges::find(along, std::string_view(axis.name)) != along.end();
    const int own = all_->rank() / stride % axis.size;
    std::vector<int> finer;
    for (const int outer : ranks) {
      for (int index = 0; index < axis.size; ++index) {
        if (varies || index == own) finer.push_back(outer + (index * stride));
      }
    }
    ranks = std::move(finer);
  }
  return all_->subgroup(ranks);
}

std::string Mesh::text() const {
  std::vector<std::string> parts;
  parts.reserve(axes_.size());
  for (const Axis& axis : axes_) parts.push_back(fmt::format("{} {}", axis.name, axis.size));
  return fmt::format("{}", fmt::join(parts, " x "));
}

}  // namespace muster::core
