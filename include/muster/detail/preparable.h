#pragma once

#include <muster/dataset.h>
#include <muster/module_ref.h>
#include <muster/options.h>
#include <muster/scheduler.h>

// Tells wrong arguments of `prepare`, for which a compiler would list every overload.
namespace muster::detail {

/// Whether an argument of that type binds to a reference that is kept.
template <typename Argument, typename Base>
concept Lasting = std::convertible_to<Argument, Base&>;

template <typename T>
concept ModelLike = std::convertible_to<T, ModuleRef> || Lasting<T, std::vector<at::Tensor>>;
template <typename T>
concept DatasetLike = Dataset<std::remove_cvref_t<T>>;
template <typename T>
concept StandsAlone =
    Lasting<T, torch::optim::Optimizer> || Lasting<T, torch::optim::ReduceLROnPlateauScheduler>;

template <typename T>
concept Unpreparable =
    !ModelLike<T> && !DatasetLike<T> && !StandsAlone<T> && !Lasting<T, torch::optim::LRScheduler>;

template <typename First, typename... Rest>
inline constexpr bool kMayBePrepared = ModelLike<First> || DatasetLike<First> || StandsAlone<First>;
template <typename First, typename Second, typename... Rest>
inline constexpr bool kMayBePrepared<First, Second, Rest...> =
    DatasetLike<First> ||
    (ModelLike<First> && sizeof...(Rest) == 0 && std::convertible_to<Second, PrepareOptions>) ||
    (ModelLike<First> && Lasting<Second, torch::optim::Optimizer> &&
     (std::convertible_to<Rest, PrepareOptions> && ...)) ||
    (Lasting<First, torch::optim::LRScheduler> && std::convertible_to<Second, const Optimizer&>);

template <typename... Arguments>
concept WrongForPrepare = !kMayBePrepared<Arguments...>;

/// Fits wherever the result is used, so that the one error stays the only one.
struct Refused {
  template <typename T>
  operator T() const;
};

}  // namespace muster::detail
