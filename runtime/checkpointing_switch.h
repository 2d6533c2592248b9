#pragma once

// Models reach the switch with no Accelerator at hand, so it belongs to the process.
namespace muster::detail {

void set_checkpointing(bool is_on);
/// Whether it is on, and yet no block has been checkpointed since.
bool checkpointing_is_unused();

}  // namespace muster::detail
