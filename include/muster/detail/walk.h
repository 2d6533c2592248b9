#pragma once

#include <muster/detail/nested.h>

// Visiting the parts of nested values.
namespace muster::detail {

/// Calls `visit(part, path)` on each part that `Test` accepts, in an order that depends on the
/// value alone. Undefined tensors are left out. A path reads like `.data[ids]`.
template <template <typename> class Test, typename T, typename Visit>
void walk(T& value, const Visit& visit, const std::string& path = "") {
  const auto step = [&](auto& part, const auto& key) {
    walk<Test>(part, visit, c10::str(path, '[', key, ']'));
  };
  if constexpr (IsTensor<T>::value) {
    if (value.defined()) visit(value, path);
  } else if constexpr (Test<T>::value) {
    visit(value, path);
  } else if constexpr (kIs<T, torch::data::Example>) {
    walk<Test>(value.data, visit, path + ".data");
    if constexpr (requires { value.target; }) walk<Test>(value.target, visit, path + ".target");
  } else if constexpr (Record<T>) {
    std::size_t index = 0;
    std::apply([&](auto&... members) { (step(members, index++), ...); }, members_of(value));
  } else if constexpr (kIs<T, std::optional>) {
    if (value) walk<Test>(*value, visit, path);
  } else if constexpr (kIs<T, std::vector> && HoldsTensors<T>) {
    for (std::size_t index = 0; index < value.size(); ++index) step(value[index], index);
  } else if constexpr (Map<T>) {
    std::vector<typename T::value_type*> entries;
    entries.reserve(value.size());
    for (auto& entry : value) entries.push_back(&entry);
    std::ranges::sort(entries, [](const auto* a, const auto* b) { return a->first < b->first; });
    for (auto* entry : entries) {
      if constexpr (std::is_enum_v<typename T::key_type>) {
        step(entry->second, static_cast<std::int64_t>(entry->first));
      } else {
        step(entry->second, entry->first);
      }
    }
  }
}

struct Part {
  std::string path;
  const void* value = nullptr;
};

/// Throws unless all values have parts with the same paths.
void require_same_parts(const std::vector<std::vector<Part>>& values);

/// A value like the first. Each part that `Test` accepts is `combine(that part of each, path)`.
template <template <typename> class Test, typename T, typename Combine>
T zip(const std::vector<T*>& values, const Combine& combine) {
  std::vector<std::vector<Part>> parts(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    walk<Test>(*values[i],
               [&](auto& part, const std::string& path) { parts[i].push_back({path, &part}); });
  }
  require_same_parts(parts);
  T result = *values.front();
  std::size_t index = 0;
  walk<Test>(result, [&]<typename Leaf>(Leaf& leaf, const std::string& path) {
    std::vector<const Leaf*> alike;
    alike.reserve(parts.size());
    for (const auto& of_one : parts) alike.push_back(static_cast<const Leaf*>(of_one[index].value));
    leaf = combine(alike, path);
    ++index;
  });
  return result;
}

}  // namespace muster::detail
