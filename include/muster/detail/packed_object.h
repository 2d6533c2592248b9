#pragma once

#include <muster/detail/nested.h>

#include <filesystem>

// Nested values in the form in which they travel between the ranks of a job.
namespace muster::detail {

template <typename T>
struct IsPlain
    : std::bool_constant<std::is_arithmetic_v<T> || std::is_enum_v<T> || IsTensor<T>::value ||
                         std::same_as<T, std::string> || std::same_as<T, std::filesystem::path>> {};

template <typename T>
concept Sendable = std::default_initializable<T> && made_of<T, IsPlain>();

/// Values are taken out in the order in which they were put in.
class PackedObject {
 public:
  std::string bytes;
  /// Kept apart, so that they can travel with no copy.
  std::vector<at::Tensor> tensors;

  template <typename T>
  void put(const T& value) {
    if constexpr (IsTensor<T>::value) {
      put(value.defined());
      if (value.defined()) tensors.push_back(value);
    } else if constexpr (std::same_as<T, std::filesystem::path>) {
      put(value.string());
    } else if constexpr (std::same_as<T, std::string>) {
      put(value.size());
      bytes += value;
    } else if constexpr (Record<T>) {
      // Users write `tie_members` once, for values that can be changed. This only reads.
      std::apply([this](auto&... members) { (this->put(members), ...); },
                 members_of(const_cast<T&>(value)));
    } else if constexpr (kIs<T, std::optional>) {
      put(value.has_value());
      if (value) put(*value);
    } else if constexpr (kIs<T, std::vector> || Map<T>) {
      put(value.size());
      for (const auto& element : value) put<typename T::value_type>(element);
    } else {
      static_assert(IsPlain<T>::value, "this type cannot be sent; give it tie_members()");
      bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
    }
  }

  template <typename T>
  T take() {
    T value{};
    if constexpr (IsTensor<T>::value) {
      if (take<bool>()) value = take_tensor();
    } else if constexpr (std::same_as<T, std::string> || std::same_as<T, std::filesystem::path>) {
      value = take_bytes(take<std::size_t>());
    } else if constexpr (Record<T>) {
      const auto fill = [this]<typename Member>(Member& member) { member = this->take<Member>(); };
      std::apply([&](auto&... members) { (fill(members), ...); }, members_of(value));
    } else if constexpr (kIs<T, std::optional>) {
      if (take<bool>()) value = take<typename T::value_type>();
    } else if constexpr (kIs<T, std::vector>) {
      for (auto left = take<std::size_t>(); left > 0; --left) {
        value.push_back(take<typename T::value_type>());
      }
    } else if constexpr (Map<T>) {
      for (auto left = take<std::size_t>(); left > 0; --left) {
        value.insert(take<std::pair<typename T::key_type, typename T::mapped_type>>());
      }
    } else {
      take_bytes(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    }
    return value;
  }

 private:
  std::string_view take_bytes(std::size_t count);
  at::Tensor take_tensor();

  std::size_t bytes_taken_ = 0;
  std::size_t tensors_taken_ = 0;
};

template <typename T>
PackedObject pack_object(const T& value) {
  PackedObject packed;
  packed.put(value);
  return packed;
}

}  // namespace muster::detail
