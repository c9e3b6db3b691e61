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
  void dequantize(cl_command_queue queue, const View& weights) const;

 private:
  int64_t bands(Method method) const;
  int64_t dequantize_groups() const;
  void launch(const Kernel& kernel, cl_command_queue queue, std::array<int64_t, 2> groups, const View& x,
              const Epilogue& epilogue) const;
  void warm_up(cl_context context, cl_device_id device) const;

  Plan plan_;
  Kernels kernels_;
  Matrix matrix_;
  Table table_;
  cl_mem blob_;
  Owned<cl_mem> image_;
};

}  // namespace nybble::impl::opencl
