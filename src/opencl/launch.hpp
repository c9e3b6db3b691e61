// From a packed matrix and views to kernels on a queue.
#pragma once

#include "core/packed.hpp"
#include "opencl/kernels/arguments.h"
#include "opencl/programs.hpp"

namespace nybble::impl::opencl {

// A matrix with all that a call must not wait for: its kernels, and any image of its codes.
class PreparedMatrix {
 public:
  PreparedMatrix(const PackedMatrix& w, const Plan& plan, const Kernels& kernels, cl_context context,
                 cl_device_id device);

  const Plan& plan() const { return plan_; }

  void multiply(cl_command_queue queue, Method method, const View& x, const Epilogue& epilogue) const;
  void weigh_inputs(cl_command_queue queue, const View& x, const Routes& routes, const View& weighted) const;
  // A row of y for each pair, each from a pass of its own over its expert.
  void multiply_pairs(cl_command_queue queue, const View& x, const Routes& routes, const Epilogue& epilogue) const;
  void combine(cl_command_queue queue, const View& results, const Routes& routes, Epilogue epilogue) const;
  void dequantize(cl_command_queue queue, const View& weights) const;

 private:
  int64_t n_blocks(Method method) const;
  int64_t dequantize_groups() const;
  int64_t weigh_groups() const;
  int64_t combine_groups() const;
  void launch(const Kernel& kernel, cl_command_queue queue, std::array<int64_t, 2> groups, const View& x,
              const Epilogue& epilogue, const Routes& routes = {}, int64_t sharing = 1) const;
  void warm_up(cl_context context, cl_device_id device) const;

  Plan plan_;
  Kernels kernels_;
  Matrix matrix_;
  Descriptor descriptor_;
  cl_mem blob_;
  Owned<cl_mem> image_;
};

}  // namespace nybble::impl::opencl
