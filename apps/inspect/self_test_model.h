#pragma once

// The names in the self-test's model, for the settings that take names.
namespace muster::inspect {

inline constexpr const char* kBlockClass = "SelfTestBlock";
inline constexpr const char* kHeadPath = "head";

}  // namespace muster::inspect
