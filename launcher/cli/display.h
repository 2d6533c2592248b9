#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/text.h"
#include "launcher/config/resolve.h"
#include "launcher/hardware.h"

// How the commands show things.
namespace muster::cli {

enum class Style : std::uint8_t { kBold = 1, kDim = 2, kRed = 31, kGreen = 32, kCyan = 36 };

/// Whether standard output is a terminal that can move its cursor.
bool has_screen();
/// Plain without a screen, and under NO_COLOR.
std::string styled(Style style, const std::string& text);

/// As in `1 core` and `2 cores`.
std::string counted(std::size_t count, std::string_view noun);
/// As in `2 x NVIDIA H100 (80.00 GiB)`.
std::string gpus_text(const launcher::Hardware& hardware);

/// A row of name, value and source for each setting, or for those that were given.
TextRows setting_rows(const configuration::Resolution& resolution, bool with_defaults);
/// On standard error, on a line of its own.
void tell(const std::string& message);

}  // namespace muster::cli
