#include "runtime/data/loader.h"

#include <ATen/CPUGeneratorImpl.h>
#include <muster/detail/across_ranks.h>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/mixed_seed.h"
#include "core/torch/default_generators.h"
#include "runtime/data/loop.h"
#include "runtime/ranks/job.h"
#include "runtime/ranks/object_collectives.h"
#include "runtime/ranks/those_alive.h"

namespace muster {
namespace detail {
namespace {

/// Counts from 1 again whenever LibTorch has been seeded.
std::uint64_t next_serial() {
  static std::uint64_t seedings = 0;
  static std::uint64_t loaders = 0;
  if (std::exchange(seedings, core::seedings()) != core::seedings()) loaders = 0;
  return ++loaders;
}

void require_within(const char* option, std::size_t value, std::size_t lowest,
                    std::size_t highest) {
  if (value < lowest || value > highest) {
    fail("{} is {}; it must be from {} to {}", option, value, lowest, highest);
  }
}

void check_options(const Loader& loader) {
  const LoaderOptions& options = loader.options;
  const BatchSource::Traits traits = loader.source->traits();
  const auto ranks = static_cast<std::size_t>(loader.process_group.size());
  require_within("batch_size", options.batch_size, 1, std::size_t{1} << 40);
  require_within("num_workers", options.num_workers, 0, 1024);
  require_within("prefetch_factor", options.prefetch_factor, 1, std::size_t{1} << 20);
  if (!options.shard && (options.split_batches || options.dispatch_batches.value_or(false))) {
    fail("{} shares one dataset among the ranks, so it does not go with shard = false",
         options.split_batches ? "split_batches" : "dispatch_batches");
  }
  if (const auto total = options.global_batch_size) {
    require_within("global_batch_size", *total, 1, std::size_t{1} << 40);
    if (options.batch_size != 1 || options.split_batches || !options.shard) {
      fail("global_batch_size decides each rank's share, so it does not go with {}",
           options.batch_size != 1 ? "batch_size"
           : options.shard         ? "split_batches"
                                   : "shard = false");
    }
  }
  if (options.split_batches && options.batch_size % ranks != 0) {
    fail(
        "split_batches cannot divide a batch_size of {} among {} ranks; use a multiple of {}, or "
        "global_batch_size",
        options.batch_size, ranks, ranks);
  }
  if (options.shuffle && traits.is_stream) {
    fail("a stream cannot be shuffled by its loader; turn shuffle off, and shuffle in the stream");
  }
  if (loader.is_dispatched && !traits.can_send) {
    fail(
        "rank 0 is to read the data for all ranks, but this type of batch cannot be sent; give it "
        "tie_members(), or set dispatch_batches = false");
  }
}

std::vector<std::string> shared_facts(const Loader& loader, std::optional<std::size_t> size) {
  const LoaderOptions& options = loader.options;
  std::vector<std::string> facts = {
      fmt::format("batch_size {}", options.batch_size),
      fmt::format("global_batch_size {}", options.global_batch_size.value_or(0)),
      fmt::format("shuffle {}", options.shuffle),
      fmt::format("drop_last {}", options.drop_last),
      fmt::format("even_batches {}", options.even_batches),
      fmt::format("split_batches {}", options.split_batches),
      fmt::format("shard {}", options.shard),
      fmt::format("dispatch_batches {}", loader.is_dispatched)};
  if (options.shard && !loader.is_dispatched) {
    facts.push_back(size ? fmt::format("{} examples", *size) : "no size");
  }
  return facts;
}

}  // namespace

Loader::Loader(core::ProcessGroup& ranks, core::ProcessGroup& same_rows,
               std::unique_ptr<BatchSource> data, const LoaderOptions& chosen)
    : process_group(ranks),
      twins(same_rows),
      source(std::move(data)),
      options(chosen),
      is_dispatched((ranks.size() > 1 || twins.size() > 1) && options.shard &&
                    options.dispatch_batches.value_or(source->traits().is_stream)) {
  const std::string tag = "preparing a dataset";
  std::optional<std::size_t> size;
  core::SharedFailure failure(process_group, tag);
  failure.attempt([&] {
    check_options(*this);
    if (!reads()) return;
    size = source->size();
    if (!size && !source->traits().is_stream) {
      fail("the dataset's size() gives no number, which one that is read by index needs");
    }
  });
  failure.raise_if_any();
  core::require_same(process_group, "the dataset and its options", shared_facts(*this, size));

  const std::uint64_t seed =
      options.seed.value_or(at::detail::getDefaultCPUGenerator().current_seed());
  using Facts = std::tuple<std::uint64_t, std::uint64_t, std::optional<std::size_t>>;
  const Facts own(seed, options.seed ? 0 : next_serial(), size);
  for (PackedObject& packed : gather_packed(process_group, tag, pack_object(own))) {
    const auto [its_seed, its_serial, its_size] = packed.take<Facts>();
    if (sizes.empty()) {
      move_to({.seed = its_seed});
      serial = its_serial;
    }
    sizes.push_back(options.shard && !sizes.empty() ? sizes.front() : its_size);
  }
  if (twins.size() == 1) return;
  // They must read the same rows, however each was seeded.
  const Facts agreed(next.seed, serial, sizes.front());
  const auto [first_seed, first_serial, first_size] =
      send_packed(twins, tag, pack_object(agreed), 0).take<Facts>();
  move_to({.seed = first_seed});
  serial = first_serial;
  if (is_dispatched) std::ranges::fill(sizes, first_size);
}

std::vector<std::shared_ptr<Loader>> Loader::all_alive(const Job& job) {
  return those_alive(job.loaders);
}

void Loader::note_step(const Job& job) {
  for (const auto& loader : all_alive(job)) {
    const auto running = loader->loop.lock();
    loader->trained = running && running->batch_info() ? loader->reached : loader->next;
  }
}

BatchPlan Loader::plan(bool is_joined) const {
  using enum BatchPlan::Tail;
  BatchPlan plan{.batch_size = options.batch_size, .tail = is_dispatched ? kLevel : kFill};
  if (options.shard) plan.ranks = static_cast<std::size_t>(process_group.size());
  if (options.split_batches) plan.batch_size /= plan.ranks;
  if (options.global_batch_size) {
    plan.fixed_total = *options.global_batch_size;
    plan.batch_size = (plan.fixed_total + plan.ranks - 1) / plan.ranks;
  }
  if (is_joined || !options.even_batches) plan.tail = kLeave;
  if (options.drop_last) plan.tail = kDrop;
  return plan;
}

std::size_t Loader::rank() const {
  return options.shard ? static_cast<std::size_t>(process_group.rank()) : 0;
}

std::uint64_t Loader::examples_in(std::size_t batches) const {
  constexpr std::uint64_t kLimit = std::uint64_t{1} << 62;
  const std::size_t each = plan(false).global_batch();
  if (batches > kLimit / each) {
    fail("skip_first_batches() was given {} batches, which is more than any epoch has", batches);
  }
  return batches * each;
}

std::size_t Loader::batch_count(std::size_t skipped, bool is_joined) const {
  const auto count = [&](std::optional<std::size_t> size, std::size_t of_rank) {
    if (!size) fail("the loader has no size(), because its stream has none");
    return plan(is_joined).batch_count(*size - std::min(*size, examples_in(skipped)), of_rank);
  };
  if (!is_joined) return count(sizes.at(static_cast<std::size_t>(process_group.rank())), rank());
  std::size_t most = 0;
  for (const auto& size : sizes) most = std::max(most, count(size, 0));
  return most;
}

std::uint64_t Loader::seed_for_draws(const LoaderState& place) const {
  const auto owner = static_cast<std::uint64_t>(options.shard ? 0 : process_group.rank());
  return core::mixed_seed({place.seed, serial, sizes.front().value_or(0), owner, place.epoch});
}

void Loader::stop_loop() {
  if (const auto running = std::exchange(loop, {}).lock()) running->abandon();
}

std::shared_ptr<Loader> make_loader(Job& job, std::unique_ptr<BatchSource> source,
                                    const LoaderOptions& options) {
  auto loader = std::make_shared<Loader>(job.data_parallel(), job.model_parallel(),
                                         std::move(source), options);
  std::erase_if(job.loaders, [](const auto& earlier) { return earlier.expired(); });
  job.loaders.push_back(loader);
  return loader;
}

}  // namespace detail

std::size_t DataLoaderBase::size() const {
  return loader_->batch_count(skipped_batches_, is_joined_);
}

std::uint64_t DataLoaderBase::epoch() const {
  const auto loop = loader_->loop.lock();
  return loop && loop->batch_info() ? loop->epoch() : loader_->next.epoch;
}

void DataLoaderBase::set_epoch(std::uint64_t epoch) {
  const LoaderState next = loader_->next;
  set_state(epoch == next.epoch ? next : LoaderState{.seed = next.seed, .epoch = epoch});
}

LoaderState DataLoaderBase::state() const { return loader_->reached; }

void DataLoaderBase::set_state(const LoaderState& state) { loader_->move_to(state); }

BatchInfo DataLoaderBase::batch_info() const {
  const auto loop = loader_->loop.lock();
  if (!loop || !loop->batch_info()) fail("batch_info() must be called in a loop over the loader");
  return *loop->batch_info();
}

std::shared_ptr<detail::Loop> DataLoaderBase::start() const {
  loader_->stop_loop();
  LoaderState from = loader_->next;
  from.examples += loader_->examples_in(skipped_batches_);
  loader_->next = {.seed = from.seed, .epoch = from.epoch + 1};
  loader_->trained = loader_->reached = from;
  loader_->handed_out = {};
  auto loop = std::make_shared<detail::Loop>(loader_, from, is_joined_);
  loader_->loop = loop;
  return loop;
}

}  // namespace muster
