#include "runtime/checkpoint/sink.h"

#include <ATen/ops/empty.h>

#include "core/io/checkpoint.h"
#include "runtime/optim/state/state_file.h"

namespace muster::state {

void DiskSink::start_file(const std::string& name, std::uint64_t /*bytes*/) {
  files_.emplace_back(folder_, name);
}

void DiskSink::append(const at::Tensor& values) {
  // Small enough to be in the cache still when it is written.
  constexpr std::size_t kRunBytes = std::size_t{1} << 20;
  File& file = files_.back();
  const at::Tensor flat = values.reshape(-1);
  core::for_each_piece(
      flat.numel(), flat.scalar_type(), [&](std::int64_t first, std::int64_t count) {
        const at::Tensor piece =
            flat.narrow(0, first, count).cpu().resolve_conj().resolve_neg().contiguous();
        std::span bytes(static_cast<const std::byte*>(piece.const_data_ptr()), piece.nbytes());
        while (!bytes.empty()) {
          const auto run = bytes.first(std::min(kRunBytes, bytes.size()));
          file.checksums.add(run);
          file.output.append(run);
          bytes = bytes.subspan(run.size());
        }
        detail::StateFile::unmap(flat);
      });
}

std::map<std::string, SavedFile> DiskSink::finish() {
  std::map<std::string, SavedFile> saved;
  for (File& file : files_) file.output.close();
  for (File& file : files_) {
    file.output.publish();
    saved[file.name] = {file.checksums.bytes(), file.checksums.all()};
  }
  return saved;
}

void MemorySink::start_file(const std::string& name, std::uint64_t bytes) {
  if (used_ == copies_.size()) copies_.emplace_back();
  Copy& copy = copies_[used_++];
  copy.name = name;
  copy.filled = 0;
  if (copy.memory.defined() && copy.memory.nbytes() >= bytes) return;
  copy.memory.reset();
  copy.memory = at::empty({static_cast<std::int64_t>(bytes)}, at::kByte);
}

void MemorySink::append(const at::Tensor& values) {
  if (values.numel() == 0) return;
  Copy& copy = copies_[used_ - 1];
  const std::int64_t bytes = values.numel() * values.element_size();
  copy.memory.narrow(0, copy.filled, bytes)
      .view(values.scalar_type())
      .view(values.sizes())
      .copy_(values);
  copy.filled += bytes;
}

void MemorySink::replay_into(Sink& other) const {
  for (const Copy& copy : std::span(copies_).first(used_)) {
    other.start_file(copy.name, static_cast<std::uint64_t>(copy.filled));
    other.append(copy.memory.narrow(0, 0, copy.filled));
  }
}

std::map<std::string, SavedFile> MemorySink::files() const {
  std::map<std::string, SavedFile> saved;
  for (const Copy& copy : std::span(copies_).first(used_)) {
    core::BlockChecksums checksums;
    checksums.add({static_cast<const std::byte*>(copy.memory.const_data_ptr()),
                   static_cast<std::size_t>(copy.filled)});
    saved[copy.name] = {checksums.bytes(), checksums.all()};
  }
  return saved;
}

}  // namespace muster::state
