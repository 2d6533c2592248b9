#pragma once

#include <cstdint>
#include <string_view>

#include "base/file.h"

// What the reader of any format says about a file that did not arrive whole.
namespace muster::core {

[[noreturn]] void refuse_damaged(const InputFile& file, std::string_view cause);
[[noreturn]] void refuse_cut_off(const InputFile& file, std::uint64_t needed_bytes);

/// Throws if the file is something that people get by mistake in place of a download.
void refuse_stand_ins(const InputFile& file);

}  // namespace muster::core
