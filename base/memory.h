#pragma once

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
/// What this process has in RAM, without mapped files and shared pages.
std::uint64_t private_memory();

std::size_t page_bytes();
/// Rounds up.
std::size_t whole_pages(std::size_t bytes);

}  // namespace muster
