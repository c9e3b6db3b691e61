#include "harness/timer/timer.hpp"

#include <stdexcept>

namespace nybble::harness {

std::unique_ptr<Timer> make_timer(const Device& device) {
#ifdef NYBBLE_CUDA_TIMER
  if (device.info().backend == Backend::cuda) return make_cuda_timer(device);
#endif
#ifdef NYBBLE_OPENCL_TIMER
  if (device.info().backend == Backend::opencl) return make_opencl_timer(device);
#endif
  if (device.info().backend == Backend::cpu) return make_cpu_timer();
  throw std::runtime_error("this build of the program cannot time " + device.info().name);
}

}  // namespace nybble::harness
