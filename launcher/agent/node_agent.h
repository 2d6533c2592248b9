#pragma once

#include "base/secret.h"
#include "launcher/platform/events.h"
#include "launcher/rendezvous/messages.h"

namespace muster::launcher {

/// Joins the job that is led from `coordinator`, trying for up to `timeout`, and runs the ranks
/// that it is given. Returns the job's status. An agent is one whose `hello` has no settings; it
/// leaves the talking to its coordinator. See Note [The coordinator and its agents].
int follow(Events& events, const Address& coordinator, Hello hello, Secret secret, Seconds timeout);

}  // namespace muster::launcher
