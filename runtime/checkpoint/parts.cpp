#include "runtime/checkpoint/parts.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include <fmt/format.h>
#include "core/io/writer.h"
#include "core/model/saver.h"

namespace muster::state {
namespace {

class PartWriter {
 public:
  PartWriter(core::ProcessGroup& process_group, bool whole_tensors, Sink& sink,
             core::SharedFailure& failure)
      : process_group_(process_group),
        whole_tensors_(whole_tensors),
        sink_(sink),
        failure_(failure) {}

  void write(Part& part) {
    std::ranges::stable_sort(part.entries, core::CheckpointWriter::comes_before,
                             [](const Entry& entry) { return entry.values.scalar_type(); });
    std::vector<std::optional<core::Range>> ranges;
    ranges.reserve(part.entries.size());
    std::vector<bool> is_chosen;
    for (const Entry& entry : part.entries) {
      is_chosen.push_back(choose_replica(part, entry));
      ranges.push_back(is_chosen.back() ? range_to_write(entry) : std::nullopt);
    }
    failure_.attempt([&] { start_file(part, ranges); });

    const auto append = [&](const at::Tensor& values) {
      failure_.attempt([&] { sink_.append(values); });
    };
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      const Entry& entry = part.entries[i];
      if (whole_tensors_ && entry.shard != nullptr) {
        core::collect_on_rank_0(process_group_, entry.name, *entry.shard, entry.values, append);
      } else if (entry.shard != nullptr && is_chosen[i]) {
        const at::Tensor run = entry.shard->to_flat_layout(fmt::format("saving '{}'", entry.name),
                                                           entry.values.detach());
        if (ranges[i]) append(run);
      } else if (ranges[i]) {
        append(entry.values.detach());
      }
    }
  }

  Manifest& written() { return written_; }

 private:
  /// Whether this rank is in the replica that writes the entry. All ranks come to the same choice.
  bool choose_replica(const Part& part, const Entry& entry) {
    const int rank = process_group_.rank();
    if (part.is_own()) return true;
    if (whole_tensors_) return rank == 0;
    // The one that has written least takes it.
    const core::Layout layout =
        entry.shard != nullptr ? entry.shard->flat_layout() : core::Layout();
    std::vector<std::int64_t>& loads = loads_[{layout.parts(), layout.stages}];
    loads.resize(static_cast<std::size_t>(layout.replicas(process_group_.size())));
    const auto chosen =
        entry.is_from_first_replica ? loads.begin() : std::ranges::min_element(loads);
    if (!entry.is_from_first_replica) {
      *chosen += c10::multiply_integers(entry.shape) * entry.values.element_size();
    }
    return chosen - loads.begin() == layout.replica_of(rank);
  }

  /// For a rank of the chosen replica.
  std::optional<core::Range> range_to_write(const Entry& entry) const {
    const core::Range all{0, c10::multiply_integers(entry.shape)};
    if (whole_tensors_ || entry.shard == nullptr) return all;
    const core::Range own = entry.shard->flat_layout().span_of(entry.shard->part());
    const bool stands_for_empty_tensor = all.count == 0 && entry.shard->part() == 0;
    return own.count > 0 || stands_for_empty_tensor ? std::optional(own) : std::nullopt;
  }

  void start_file(const Part& part, const std::vector<std::optional<core::Range>>& ranges) {
    const bool is_whole = !part.is_own() && (whole_tensors_ || process_group_.size() == 1);
    const std::string file =
        is_whole ? part.name + ".safetensors" : file_of_rank(part.name, process_group_.rank());
    std::vector<core::TensorSpec> specs;
    std::vector<Piece*> pieces;
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      const std::optional<core::Range>& range = ranges[i];
      if (!range) continue;
      const Entry& entry = part.entries[i];
      const at::ScalarType dtype = entry.values.scalar_type();
      const bool is_all = range->count == c10::multiply_integers(entry.shape);
      specs.push_back({entry.name, dtype, is_all ? entry.shape : std::vector{range->count}});
      SavedTensor& saved = written_.parts[part.name][entry.name] = {dtype, entry.shape};
      pieces.push_back(&saved.pieces.emplace_back(file, 0, range->first, range->count));
    }
    if (specs.empty()) return;

    std::string header = core::make_header(specs);
    std::uint64_t end = header.size();
    for (std::size_t i = 0; i < specs.size(); ++i) {
      pieces[i]->offset = std::exchange(end, end + specs[i].bytes());
    }
    sink_.start_file(file, end);
    sink_.append(at::from_blob(header.data(), {std::ssize(header)}, at::kByte));
  }

  core::ProcessGroup& process_group_;
  bool whole_tensors_;
  Sink& sink_;
  core::SharedFailure& failure_;
  /// By the number of ranks in a replica, and their stages: the bytes that each replica writes.
  std::map<std::pair<int, std::vector<int>>, std::vector<std::int64_t>> loads_;
  Manifest written_;
};

}  // namespace

Manifest write_parts(core::ProcessGroup& process_group, std::vector<Part> parts, bool whole_tensors,
                     Sink& sink, core::SharedFailure& failure) {
  PartWriter writer(process_group, whole_tensors, sink, failure);
  for (Part& part : parts) writer.write(part);
  return std::move(writer.written());
}

}  // namespace muster::state
