#pragma once

#include "configuration/document.h"

// Accelerate's keys and flags, from 2021 on, in terms of Muster's settings.
namespace muster::configuration {

/// `above` is what overrides the file. Nothing that this makes moot is refused or remarked on.
Layer translate_file(const Document& document, const Layer& above, Notices& notices);

/// What the flags and the environment override of any file.
Layer overrides(const Document& flags, const Layer& environment);

/// `below` is what the flags override. Some of them change only one side of a setting.
Layer translate_flags(const Document& flags, const Layer& below, Notices& notices);

}  // namespace muster::configuration
