#pragma once

#include <string>
#include <string_view>

// A rank hands its fatal error to the launcher through a pipe, so that bad input which stops every
// rank is reported once and not once per rank.
namespace muster::error_channel {

inline constexpr const char* kVariable = "MUSTER_ERROR_PIPE";

/// The value of `kVariable` for a rank that inherits `write_fd`.
std::string describe(int write_fd);
/// The descriptor that a variable describes so, or -1.
int inherited_pipe(const char* variable);

/// Returns false if no launcher took the whole message.
bool send(std::string_view message);

/// Sent by a rank that starts to wait for the others. The launcher can then tell that it waits in
/// vain for one that has ended.
inline constexpr char kArrived = '\0';
/// Sent by a rank of an elastic job whose program has been told to save and stop.
inline constexpr char kYielded = '\1';
/// Sent by such a rank after its first optimizer step.
inline constexpr char kStepped = '\2';

}  // namespace muster::error_channel
