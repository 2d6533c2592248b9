#include "runtime/checkpoint/reader.h"

#include <ATen/ops/empty.h>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/io/checkpoint.h"
#include "runtime/optim/state/state_file.h"

namespace muster::state {
namespace {

constexpr const char* kLoading = "loading a checkpoint";

core::Range range_of(const Piece& piece) { return {piece.first, piece.count}; }

}  // namespace

Reader::Reader(core::ProcessGroup& process_group, Manifest manifest, std::filesystem::path folder)
    : process_group_(process_group), manifest_(std::move(manifest)), folder_(std::move(folder)) {
  std::string own;
  for (const auto& [name, file] : manifest_.files) {
    std::error_code absent;
    own += !folder_.empty() && std::filesystem::exists(folder_ / name, absent) ? '1' : '0';
  }
  const std::vector<std::string> all = core::gather_text(process_group, kLoading, own);
  std::size_t index = 0;
  for (const auto& [name, file] : manifest_.files) {
    std::set<int>& ranks = seen_by_[name];
    for (int rank = 0; rank < process_group.size(); ++rank) {
      if (all[static_cast<std::size_t>(rank)][index] == '1') ranks.insert(rank);
    }
    ++index;
  }
}

std::optional<int> Reader::sender_of(const Want& want, const Piece& piece) const {
  const std::set<int>& ranks = seen_by_.at(piece.file);
  if (std::ssize(ranks) == process_group_.size()) return std::nullopt;
  for (int rank = 0; rank < process_group_.size(); ++rank) {
    if (ranks.contains(rank) || want.range_on(rank).overlap(range_of(piece)).count == 0) continue;
    if (!ranks.empty()) return *ranks.begin();
    throw Damaged(
        fmt::format("{} is missing. If the machines that saved it had disks of their own, copy "
                    "their folders into one",
                    piece.file));
  }
  return std::nullopt;
}

void Reader::verify(const std::vector<Want>& wants) {
  const int rank = process_group_.rank();
  std::map<std::string, std::set<std::uint64_t>> blocks;
  for (const Want& want : wants) {
    const std::uint64_t element_bytes = c10::elementSize(want.saved->dtype);
    for (const Piece& piece : want.saved->pieces) {
      const core::Range range = sender_of(want, piece) == rank
                                    ? range_of(piece)
                                    : want.range_on(rank).overlap(range_of(piece));
      if (range.count == 0 || !sees(rank, piece)) continue;
      const std::uint64_t start =
          piece.offset + (static_cast<std::uint64_t>(range.first - piece.first) * element_bytes);
      const std::uint64_t last =
          start + (static_cast<std::uint64_t>(range.count) * element_bytes) - 1;
      for (std::uint64_t block = start / core::kBlockBytes; block <= last / core::kBlockBytes;
           ++block) {
        blocks[piece.file].insert(block);
      }
    }
  }
  core::SharedFailure failure(process_group_, kLoading);
  failure.attempt([&] {
    for (const auto& [name, of_file] : blocks) verify_blocks(name, of_file);
  });
  try {
    failure.raise_if_any();
  } catch (const Error& error) {
    // Otherwise the ranks have lost each other, which no older checkpoint would mend.
    process_group_.run(core::barrier(kLoading));
    throw Damaged(error.what());
  }
}

void Reader::verify_blocks(const std::string& name, const std::set<std::uint64_t>& blocks) const {
  const InputFile file(folder_ / name);
  const SavedFile& saved = manifest_.files.at(name);
  if (file.size() != saved.bytes) {
    fail("{} has {} bytes, and was saved with {}", name, file.size(), saved.bytes);
  }
  for (const std::uint64_t block : blocks) {
    const std::uint64_t start = block * core::kBlockBytes;
    const std::uint64_t end = std::min(start + core::kBlockBytes, saved.bytes);
    if (!core::Checksum{start, end - start, saved.checksums[block]}.holds_for(file)) {
      fail("{} has changed since it was saved, between its bytes {} and {}", name, start, end);
    }
  }
}

void Reader::read_from(const SavedTensor& saved, const Piece& piece, std::int64_t first,
                       const at::Tensor& out) const {
  const core::StoredTensor stored{{piece.file, saved.dtype, {piece.count}},
                                  std::make_shared<InputFile>(folder_ / piece.file),
                                  piece.offset};
  core::read_elements(stored, first - piece.first, out);
  detail::StateFile::unmap(out);
}

void Reader::read(const std::vector<Want>& wants) {
  const int rank = process_group_.rank();
  core::SharedFailure failure(process_group_, kLoading);
  for (const Want& want : wants) {
    const core::Range own = want.range_on(rank);
    const auto fill = [&](core::Range range, const core::Layout::Source& source) {
      if (want.shard == nullptr) {
        source(range.first, want.target.narrow(0, range.first - own.first, range.count));
        return;
      }
      const core::Layout& layout = want.shard->layout;
      const core::Range local = layout.within(want.shard->part(), range);
      if (local.count > 0) {
        layout.read(want.shard->part(), local.first,
                    want.target.narrow(0, local.first, local.count), source);
      }
    };
    for (const Piece& piece : want.saved->pieces) {
      if (const core::Range range = own.overlap(range_of(piece));
          range.count > 0 && sees(rank, piece)) {
        failure.attempt([&] {
          fill(range, [&](std::int64_t first, const at::Tensor& out) {
            read_from(*want.saved, piece, first, out);
          });
        });
      }
      const std::optional<int> sender = sender_of(want, piece);
      if (!sender) continue;
      core::for_each_piece(
          piece.count, want.saved->dtype, [&](std::int64_t start, std::int64_t count) {
            const core::Range sent{piece.first + start, count};
            const at::Tensor values = process_group_.allocate(count, want.saved->dtype);
            if (rank == *sender) {
              failure.attempt([&] { read_from(*want.saved, piece, sent.first, values); });
            }
            process_group_.run(core::broadcast("loading from " + piece.file, values, *sender));
            if (const core::Range range = own.overlap(sent);
                range.count > 0 && !sees(rank, piece)) {
              fill(range, [&](std::int64_t first, const at::Tensor& out) {
                out.copy_(values.narrow(0, first - sent.first, out.numel()));
              });
            }
          });
    }
  }
  failure.raise_if_any();
}

}  // namespace muster::state
