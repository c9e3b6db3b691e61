#pragma once

namespace nybble::ggml {

// Throws the reason why the backend cannot work with the ggml that has loaded it.
void require_compatible_ggml();

}  // namespace nybble::ggml
