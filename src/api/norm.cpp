#include <algorithm>
#include <cmath>

#include "api/boundary.hpp"

namespace nybble::impl {
namespace {

Norm read_norm(const nybble_view* x, const nybble_view* weight, const nybble_view* y,
               const nybble_norm_options& options) {
  Norm norm{read_view("x", x),    read_view("the weight", weight), read_view("y", y), {}, {}, options.epsilon,
            options.weight_offset};
  require(std::isfinite(norm.epsilon) && norm.epsilon >= 0, "epsilon is {}; it must be 0 or more", norm.epsilon);
  require(std::max(norm.x.rows, norm.x.columns) <= 1 << 30, "x is {} x {}; neither may pass 2^30", norm.x.rows,
          norm.x.columns);
  require_shape("the weight", norm.weight, 1, norm.x.columns);
  require_shape("y", norm.y, norm.x.rows, norm.x.columns);
  require_writable("y", norm.y);
  require(norm.y == norm.x || !overlap(norm.y, norm.x), "y overlaps x; it must be x itself, or share no memory");
  require(!overlap(norm.y, norm.weight), "y overlaps the weight; they must share no memory");
  require(options.sum == nullptr || options.residual != nullptr, "there is a view for the sum, but no residual to add");
  if (options.residual == nullptr) return norm;
  norm.residual = read_view("the residual", options.residual);
  require_shape("the residual", norm.residual, norm.x.rows, norm.x.columns);
  require(!overlap(norm.y, norm.residual), "y overlaps the residual; they must share no memory");
  const char* name = options.sum == nullptr ? "the residual" : "the sum";
  norm.sum = options.sum == nullptr ? norm.residual : read_view(name, options.sum);
  require_shape(name, norm.sum, norm.x.rows, norm.x.columns);
  require_writable(name, norm.sum);
  require(norm.sum == norm.residual || !overlap(norm.sum, norm.residual),
          "the sum overlaps the residual; it must be the residual itself, or share no memory");
  for (const View& other : {norm.x, norm.weight, norm.y})
    require(!overlap(norm.sum, other), "{} overlaps x, y or the weight; it must share no memory", name);
  return norm;
}

}  // namespace
}  // namespace nybble::impl

using namespace nybble::impl;

nybble_status nybble_rms_norm(const nybble_device* device, const nybble_view* x, const nybble_view* weight,
                              const nybble_view* y, const nybble_norm_options* options) {
  return guarded([&] {
    const Device& own = *device_of(device);
    if (own.info().backend != NYBBLE_BACKEND_CUDA)
      fail(NYBBLE_UNSUPPORTED, "rms_norm is for CUDA, where it keeps launches overlapped, and not for {}",
           own.info().name);
    const auto given = options_or_defaults(options);
    const Norm norm = read_norm(x, weight, y, given);
    if (!norm.x.empty()) own.rms_norm(norm, given.stream, given.overlap_launches);
  });
}
