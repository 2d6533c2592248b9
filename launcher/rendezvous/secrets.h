#pragma once

#include "base/secret.h"
#include "launcher/plan/plan.h"
#include "launcher/platform/process.h"
#include "launcher/rendezvous/messages.h"

// Which secret each process of a job gets. See Note [Who can join].
namespace muster::launcher {

/// That of the launchers. A job whose processes all descend from this one needs no file.
Secret secret_of(const Plan& plan);

/// That of one start of the ranks. Each launcher works it out, so it never travels, and a rank that
/// prints its environment does not give away the user's own.
std::string secret_of_ranks(const Secret& of_launchers, const Start& start);

/// Lets the agents that this mpirun starts find the secret: on other machines by the name of its
/// file, because mpirun sends variables in the clear.
ProcessSpec with_secret(ProcessSpec mpirun, const Secret& secret);

}  // namespace muster::launcher
