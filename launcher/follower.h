#pragma once

#include "launcher/events.h"
#include "launcher/messages.h"
#include "settings/secret.h"

namespace muster::launcher {

/// Joins the job that is led from `leader`, trying for up to `timeout`, and runs the ranks that it
/// is given. Returns the job's status. An agent is one whose `hello` has no settings; it leaves the
/// talking to its leader. See Note [Leader and followers].
int follow(Events& events, const Address& leader, Hello hello, Secret secret, Seconds timeout);

}  // namespace muster::launcher
