#include <muster/data_loader.h>

#include <numeric>
#include <random>

namespace muster::detail {
namespace {

/// Not `std::shuffle`, whose result differs between standard libraries.
void shuffle(std::vector<std::size_t>& order, std::uint64_t seed, std::uint64_t epoch) {
  std::seed_seq sequence{seed, seed >> 32, epoch, epoch >> 32};
  std::mt19937_64 random(sequence);
  for (std::size_t left = order.size(); left > 1; --left) {
    std::swap(order[left - 1], order[random() % left]);
  }
}

}  // namespace

std::size_t BatchPlan::batch_count() const {
  const std::size_t global = batch_size * ranks;
  return (examples / global) + (!drop_last && examples % global != 0 ? 1 : 0);
}

std::vector<std::size_t> BatchPlan::indices(std::uint64_t epoch) const {
  std::vector<std::size_t> order(examples);
  std::iota(order.begin(), order.end(), 0);
  if (shuffle_seed) shuffle(order, *shuffle_seed, epoch);
  if (ranks == 1 && !drop_last) return order;

  std::vector<std::size_t> own;
  own.reserve(batch_count() * batch_size);
  for (std::size_t batch = 0; batch < batch_count(); ++batch) {
    const std::size_t first = ((batch * ranks) + rank) * batch_size;
    for (std::size_t i = 0; i < batch_size; ++i) own.push_back(order[(first + i) % examples]);
  }
  return own;
}

}  // namespace muster::detail
