// For tests and benchmarks; may change in any release. See unstable.h.
#pragma once

#include <nybble/unstable.h>
#include <nybble/matmul.hpp>

#include <string>
#include <vector>

namespace nybble::unstable {

inline std::vector<std::string> kernels(const Device& device) {
  std::vector<std::string> names;
  while (const auto* name =
             detail::receive<const char*>(nullptr, nybble_unstable_kernel_name, device.handle(), names.size())) {
    names.emplace_back(name);
  }
  return names;
}

inline std::string facts(const Device& device) {
  return detail::receive<const char*>(nullptr, nybble_unstable_device_facts, device.handle());
}

inline PackedMatrix force(const PackedMatrix& w, const std::string& plan) {
  return PackedMatrix(detail::make(nybble_packed_free, nybble_unstable_force, w.handle(), plan.c_str()));
}

inline std::string plan(const View& x, const PackedMatrix& w, const View& y, const MatmulOptions& options = {}) {
  using namespace detail;
  return receive<const char*>(nullptr, nybble_unstable_plan, address(to_c(x)), w.handle(), address(to_c(y)),
                              CMatmulOptions(options).get());
}

inline std::string routed_plan(const PackedMatrix& w, int64_t tokens, int64_t choices, DType dtype,
                               const MatmulOptions& options = {}) {
  using namespace detail;
  return receive<const char*>(nullptr, nybble_unstable_routed_plan, w.handle(), tokens, choices,
                              static_cast<nybble_dtype>(dtype), CMatmulOptions(options).get());
}

}  // namespace nybble::unstable
