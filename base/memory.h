#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

// The RAM that this process may use. `root` is where `proc` and `sys` are looked for.
namespace muster {

/// The machine's, or a cgroup's limit if that is less.
std::uint64_t total_memory(const std::filesystem::path& root = "/");
/// What is left of it. Cached files count as free.
std::uint64_t available_memory(const std::filesystem::path& root = "/");
/// What `ulimit -d` and `ulimit -v` still let this process allocate.
std::uint64_t allocatable_memory();

std::size_t page_bytes();
/// Rounds up.
std::size_t whole_pages(std::size_t bytes);
/// Fresh pages for `munmap` to free, huge ones where they fit. Null, with `errno` set, if the
/// system refuses.
std::byte* map_pages(std::size_t bytes);

}  // namespace muster
