#pragma once

namespace muster::cp {

/// From now on, `scaled_dot_product_attention` of a sliced sequence is a ring. See Note [Ring
/// attention].
void install_attention();

}  // namespace muster::cp
