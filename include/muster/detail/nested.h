#pragma once

#include <ATen/core/Tensor.h>
#include <torch/data/example.h>

#include <algorithm>
#include <array>
#include <concepts>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

// What a nested value is made of. docs/data.md lists the types.
namespace muster::detail {

template <typename T, template <typename...> class Template>
inline constexpr bool kIs = false;
template <template <typename...> class Template, typename... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

template <typename T>
concept Map = requires(T map) {
  { map[std::declval<typename T::key_type>()] } -> std::same_as<typename T::mapped_type&>;
};
template <typename T>
concept TiesMembers = requires(T& value) { tie_members(value); };
template <typename T>
concept Record = TiesMembers<T> || kIs<T, torch::data::Example> ||
                 requires { typename std::tuple_size<T>::type; };

/// A tuple of references.
template <Record T>
auto members_of(T& record) {
  if constexpr (TiesMembers<T>) {
    return tie_members(record);
  } else if constexpr (!kIs<T, torch::data::Example>) {
    return std::apply([](auto&... members) { return std::tie(members...); }, record);
  } else if constexpr (std::is_void_v<typename T::TargetType>) {
    return std::tie(record.data);
  } else {
    return std::tie(record.data, record.target);
  }
}

/// Whether `Test` accepts the type, or else all that it is made of.
template <typename T, template <typename> class Test>
constexpr bool made_of() {
  if constexpr (Test<T>::value) {
    return true;
  } else if constexpr (Record<T>) {
    using Members = decltype(members_of(std::declval<T&>()));
    return []<typename... Member>(std::tuple<Member...>* /*members*/) {
      return (made_of<std::remove_cvref_t<Member>, Test>() && ...);
    }(static_cast<Members*>(nullptr));
  } else if constexpr (kIs<T, std::vector> || kIs<T, std::optional>) {
    return made_of<typename T::value_type, Test>();
  } else if constexpr (Map<T>) {
    return made_of<typename T::mapped_type, Test>();
  } else {
    return false;
  }
}

template <typename T>
concept Container = Record<T> || Map<T> || kIs<T, std::vector> || kIs<T, std::optional>;

template <typename T>
struct IsTensor : std::is_same<T, at::Tensor> {};
template <typename T>
struct IsOpaque : std::bool_constant<!Container<T> && !IsTensor<T>::value> {};
template <typename T>
struct IsList : std::bool_constant<IsTensor<T>::value || kIs<T, std::vector>> {};

template <typename T>
concept HoldsTensors = !made_of<T, IsOpaque>();
template <typename T>
concept OnlyTensors = HoldsTensors<T> && made_of<T, IsTensor>();
/// All of it is in tensors and vectors, so that it can have a row for each example.
template <typename T>
concept HasRows = made_of<T, IsList>();

/// What has one row for each example of a batch. A vector of tensors is taken for several such.
template <typename T>
struct IsColumn : IsTensor<T> {};
template <typename Element>
struct IsColumn<std::vector<Element>>
    : std::bool_constant<!(HoldsTensors<Element> && HasRows<Element>)> {};

}  // namespace muster::detail
