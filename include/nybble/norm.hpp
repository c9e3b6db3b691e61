#pragma once

#include <nybble/norm.h>
#include <nybble/device.hpp>

namespace nybble {

// See nybble_norm_options.
struct NormOptions {
  float epsilon = 1e-6F;
  float weight_offset = 0;
  View residual = {};  // left as 0 x 0 if there is none
  View sum = {};
  void* stream = nullptr;
  bool overlap_launches = true;
};

inline void rms_norm(const Device& device, const View& x, const View& weight, const View& y,
                     const NormOptions& options = {}) {
  using namespace detail;
  const nybble_view residual = to_c(options.residual);
  const nybble_view sum = to_c(options.sum);
  const nybble_norm_options own{sizeof(nybble_norm_options), options.epsilon, options.weight_offset,
                                if_given(residual),          if_given(sum),   options.stream,
                                options.overlap_launches};
  check(nybble_rms_norm(device.handle(), address(to_c(x)), address(to_c(weight)), address(to_c(y)), &own));
}

}  // namespace nybble
