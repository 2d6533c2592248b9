#include "runtime/checkpoint/loaders.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "core/torch/default_generators.h"
#include "runtime/ranks/job.h"

namespace muster::state {
namespace {

using nlohmann::json;

std::string place_name(int rank, std::size_t loader) {
  return fmt::format("loaders/{}/{}", rank, loader);
}

/// A checksum of three examples. Empty if they cannot be read, which the loop is left to report.
std::string sample_of(detail::Loader& loader, std::size_t size) try {
  core::Generators generators(0);
  const core::GeneratorScope own_draws(generators);
  if (loader.loop.expired()) loader.source->start_epoch(0);
  core::BlockChecksums checksums;
  for (const std::size_t index : {std::size_t{0}, size / 2, size - 1}) {
    const detail::Erased batch = loader.source->collate(loader.source->read({index}));
    loader.source->for_each_tensor(batch, [&](at::Tensor& tensor) {
      if (!tensor.defined()) return;
      const at::Tensor dense = tensor.to_dense().cpu().contiguous();
      checksums.add({static_cast<const std::byte*>(dense.const_data_ptr()), dense.nbytes()});
    });
  }
  return checksums.bytes() > 0 ? checksums.all().front() : "";
} catch (const std::exception&) {
  return {};
}

json trait_of(const json& loader, const std::string& trait) { return loader.value(trait, json()); }

/// One that the program has changed since the save might lead to the wrong loader.
bool is_kept_trait(const json& saved, const json& here, const std::string& trait) {
  std::multiset<json> fewer;
  std::multiset<json> more;
  for (const json& loader : saved) fewer.insert(trait_of(loader, trait));
  for (const json& loader : here) more.insert(trait_of(loader, trait));
  if (fewer.size() > more.size()) fewer.swap(more);
  return std::ranges::includes(more, fewer);
}

/// From each loader here to its place in `saved`. The most alike come first, and then the order.
std::map<std::size_t, std::size_t> pair_loaders(const json& saved, const json& here) {
  std::vector<std::string> traits = {"size", "sample"};
  for (const char* trait : {"shard", "shuffle", "chosen_seed", "global_batch"}) {
    if (is_kept_trait(saved, here, trait)) traits.emplace_back(trait);
  }
  std::set<std::tuple<std::vector<bool>, std::size_t, std::size_t>> ranked;
  for (std::size_t i = 0; i < here.size(); ++i) {
    for (std::size_t j = 0; j < saved.size(); ++j) {
      std::vector<bool> differs;
      differs.reserve(traits.size());
      for (const std::string& trait : traits) {
        const json own = trait_of(here[i], trait);
        differs.push_back(own != trait_of(saved[j], trait) || (trait == "sample" && own.is_null()));
      }
      ranked.emplace(std::move(differs), i, j);
    }
  }
  std::map<std::size_t, std::size_t> pairs;
  std::set<std::size_t> taken;
  for (const auto& [differs, i, j] : ranked) {
    if (!pairs.contains(i) && taken.insert(j).second) pairs[i] = j;
  }
  return pairs;
}

LoaderState place_of(const json& saved) {
  LoaderState place;
  read_field(saved, "seed", place.seed);
  read_field(saved, "epoch", place.epoch);
  read_field(saved, "examples", place.examples);
  return place;
}

/// Why a saved place would not lead to the examples that were to come. Empty if it does.
std::string misfit_of(const json& saved, const json& here, bool fits_ranks) {
  const auto differs = [&](const char* trait) {
    return saved.contains(trait) && here.contains(trait) && saved.at(trait) != here.at(trait);
  };
  if (!fits_ranks) return "has data for each rank, but not on as many ranks there as here";
  for (const char* trait : {"size", "sizes"}) {
    if (!differs(trait)) continue;
    return fmt::format("had {:.100} examples, and here has {:.100}", saved.at(trait).dump(),
                       here.at(trait).dump());
  }
  if (differs("shuffle") && place_of(saved).examples > 0) {
    return "was inside an epoch, and shuffles only there or only here";
  }
  return {};
}

/// Ranks with data of their own may be in different epochs.
void restore_own_place(const std::shared_ptr<detail::Loader>& loader, std::size_t index,
                       LoadPlan& load_plan) {
  for (int owner = 0; owner < load_plan.manifest().ranks; ++owner) {
    const at::Tensor words =
        load_plan.fetch_like(place_name(owner, index), at::empty({3}, at::kLong),
                             [owner](int rank) { return rank == owner; });
    if (!words.defined()) continue;
    load_plan.afterwards([loader, words] {
      const auto word = [&](int i) {
        return static_cast<std::uint64_t>(words[i].item<std::int64_t>());
      };
      loader->move_to({word(0), word(1), word(2)});
    });
  }
}

/// Returns whether the ranks divide the data as they did.
bool restore_place(const std::shared_ptr<detail::Loader>& loader, std::size_t index,
                   LoadPlan& load_plan) {
  const Manifest& manifest = load_plan.manifest();
  const json& saved = manifest.state.at("loaders").at(index);
  std::uint64_t serial = loader->serial;
  if (saved.contains("serial")) read_field(saved, "serial", serial);
  load_plan.afterwards([loader, serial, place = place_of(saved)] {
    loader->stop_loop();
    loader->move_to(place);
    loader->serial = serial;
  });
  const int ranks = load_plan.job().membership.size;
  const int saved_parts =
      manifest.part(kRanksPart).contains(place_name(0, index)) ? manifest.ranks : 1;
  const int parts = loader->options.shard ? 1 : ranks;
  const bool fits = parts == saved_parts && (parts == 1 || load_plan.has_same_ranks());
  if (parts > 1 && fits) restore_own_place(loader, index, load_plan);
  return fits;
}

}  // namespace

void LoaderPlaces::take_samples(const json& saved) {
  if (process_group_.rank() != 0) return;
  std::erase_if(samples_, [](const auto& entry) { return entry.first.expired(); });
  const auto loaders = detail::Loader::all_alive(detail::Job::of(process_group_));
  for (const auto& loader : loaders) {
    const auto is_alike = [&](const auto& other) {
      return other != loader && other->sizes.front() == loader->sizes.front() &&
             other->options.shuffle == loader->options.shuffle;
    };
    const std::size_t size = loader->sizes.front().value_or(0);
    const auto was_sampled = [&](const json& other) {
      return other.contains("sample") && trait_of(other, "size") == size;
    };
    const bool is_busy = loader->options.num_workers > 0 && !loader->loop.expired();
    if (size == 0 || loader->source->traits().is_stream || is_busy || samples_.contains(loader) ||
        (std::ranges::none_of(loaders, is_alike) && std::ranges::none_of(saved, was_sampled))) {
      continue;
    }
    samples_[loader] = sample_of(*loader, size);
  }
}

json LoaderPlaces::describe() const {
  json all = json::array();
  for (const auto& loader : detail::Loader::all_alive(detail::Job::of(process_group_))) {
    const LoaderOptions& options = loader->options;
    json& one = all.emplace_back(json{{"shard", options.shard},
                                      {"shuffle", options.shuffle},
                                      {"global_batch", loader->plan(false).global_batch()}});
    if (const auto size = loader->sizes.front()) one["size"] = *size;
    if (options.seed) one["chosen_seed"] = *options.seed;
    if (const auto sample = samples_.find(loader);
        sample != samples_.end() && !sample->second.empty()) {
      one["sample"] = sample->second;
    }
    if (options.shard) continue;
    for (const auto& size : loader->sizes) one["sizes"].push_back(size ? json(*size) : json());
  }
  return all;
}

json LoaderPlaces::capture(bool counts_steps, Part& own) {
  take_samples();
  json all = describe();
  const auto loaders = detail::Loader::all_alive(detail::Job::of(process_group_));
  for (std::size_t i = 0; i < loaders.size(); ++i) {
    LoaderState place = counts_steps ? loaders[i]->trained : loaders[i]->reached;
    all[i].update(json{{"seed", place.seed}, {"epoch", place.epoch}, {"examples", place.examples}});
    all[i]["serial"] = loaders[i]->serial;
    if (loaders[i]->options.shard) continue;
    add_whole(own, place_name(process_group_.rank(), i),
              at::from_blob(&place, {3}, at::kLong).clone());
  }
  return all;
}

void LoaderPlaces::restore(const LoadStateOptions& options, LoadPlan& load_plan) {
  const json& saved = load_plan.manifest().state.at("loaders");
  take_samples(saved);
  const json here =
      json::parse(core::broadcast_text(process_group_, "pairing data loaders", describe().dump()));
  const auto loaders = detail::Loader::all_alive(detail::Job::of(process_group_));
  if (here.size() != loaders.size()) {
    load_plan.object(fmt::format("rank 0 has {} data loaders, and rank {} has {}", here.size(),
                                 process_group_.rank(), loaders.size()));
    return;
  }
  const auto object = [&](std::size_t index, const std::string& misfit) {
    if (misfit.empty() || options.allow_other_data) return;
    load_plan.object(fmt::format("its data loader {} {}; if that is meant, set .allow_other_data",
                                 index, misfit));
  };
  std::set<std::size_t> paired;
  for (const auto& [i, j] : pair_loaders(saved, here)) {
    object(j, misfit_of(saved.at(j), here[i], restore_place(loaders[i], j, load_plan)));
    paired.insert(j);
  }
  // One for evaluation may well live at only one of the two moments.
  for (std::size_t j = 0; j < saved.size(); ++j) {
    const LoaderState place = place_of(saved.at(j));
    const bool matters = loaders.empty() || place.examples > 0 ||
                         (place.epoch > 0 && trait_of(saved.at(j), "shuffle") == true);
    if (matters && !paired.contains(j)) object(j, "is not prepared here");
  }
}

}  // namespace muster::state
