#include "opencl/programs.hpp"

#include <CL/cl_ext.h>

#include "core/error.hpp"
#include "kernel_sources.hpp"
#include "opencl/discovery.hpp"

namespace nybble::impl::opencl {
namespace {

constexpr const char* probe_cl = "WORK_GROUP kernel void probe(global uint* size) { *size = get_sub_group_size(); }";

const char* dequantizer_of(const Format& format) {
  if (format.family == Family::table) return "TABLE_DEQUANTIZER";
  if (format.family == Family::floats) return "FLOAT8_DEQUANTIZER";
  if (format.is_wide()) return "AFFINE_DEQUANTIZER";
  const bool short_scales = format.scale_type != DType::f32 && !format.has_subscales();
  return format.family == Family::zero_point && short_scales ? "FUSED_DEQUANTIZER" : "AFFINE_DEQUANTIZER";
}

std::string options_of(cl_device_id device) {
  const auto floats = ask<cl_device_fp_config>(device, CL_DEVICE_SINGLE_FP_CONFIG);
  const bool is_cpu = (ask<cl_device_type>(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU) != 0;
  return fmt::format(
      "-w -DHAS_FMA={:d} -DIS_CPU={:d}{}", (floats & CL_FP_FMA) != 0, is_cpu,
      (floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0 ? " -cl-fp32-correctly-rounded-divide-sqrt" : "");
}

}  // namespace

Kernel::Kernel(cl_program program, const char* name, int threads)
    : kernel_(create("making a kernel", cl().clCreateKernel, program, name)), threads_(threads) {}

void Kernel::launch(cl_command_queue queue, std::array<int64_t, 2> groups, std::span<const Argument> arguments) const {
  const std::array<size_t, 2> local{threads_, 1};
  const std::array<size_t, 2> global{static_cast<size_t>(groups[0]) * threads_, static_cast<size_t>(groups[1])};
  const std::lock_guard lock(arguments_mutex_);
  for (cl_uint i = 0; i < arguments.size(); ++i) {
    check(cl().clSetKernelArg(handle(), i, arguments[i].bytes, arguments[i].data), "setting a kernel's arguments");
  }
  check(cl().clEnqueueNDRangeKernel(queue, handle(), 2, nullptr, global.data(), local.data(), 0, nullptr, nullptr),
        "launching a kernel");
}

// A kernel with many registers may get fewer lanes than the device has.
bool Kernel::fits_its_work_group(cl_device_id device) const {
  return query<size_t>(cl().clGetKernelWorkGroupInfo, handle(), device, CL_KERNEL_WORK_GROUP_SIZE) >= threads_;
}

Programs::Programs(cl_context context, cl_device_id device)
    : context_(context), device_(device), device_options_(options_of(device)) {}

// Intel's compilers can be asked for any of these, and Qualcomm's for the last. Others are taken as they come.
std::vector<int> Programs::sub_group_sizes(int max_threads) const {
  std::vector<int> sizes;
  if (!has_extension(device_, "cl_khr_subgroups") && !has_extension(device_, "cl_intel_subgroups")) return sizes;
  constexpr int threads = 128;
  if (max_threads < threads) return sizes;
  for (const int size : {16, 32, 64}) {
    try {
      if (sub_group_size(kernel(probe_cl, sub_group_options(size), "probe", threads), threads) == size) {
        sizes.push_back(size);
      }
    } catch (const Error&) {  // the compiler refuses this size
    }
  }
  return sizes;
}

Kernels Programs::kernels_for(const Plan& plan, const Format& stored) const {
  const std::string dequantizing = fmt::format("-DDEQUANTIZER={} -DBITS={} -DIMAGE={:d}", dequantizer_of(stored),
                                               stored.code_bits, plan.variant.image);
  const auto [threads, quads, words] = plan.gemv;
  const int sub_group = plan.variant.sub_group;
  const std::string gemv_options =
      fmt::format("{} -DQUADS={} -DWORDS={} {}", dequantizing, quads, words, sub_group_options(sub_group));

  Kernels kernels{{},
                  &kernel(gemm_cl, dequantizing, "gemm", plan.gemm_threads),
                  &kernel(dequantize_cl, dequantizing, "dequantize", plan.gemm_threads),
                  &kernel(routing_cl, dequantizing, "weigh_inputs", plan.gemm_threads),
                  &kernel(routing_cl, dequantizing, "combine", plan.gemm_threads)};
  for (size_t i = 0; i < kernels.gemv.size(); ++i) {
    kernels.gemv[i] = &kernel(gemv_cl, gemv_options, fmt::format("gemv{}", 1 << i).c_str(), threads);
    kernels.fit_their_work_groups &= kernels.gemv[i]->fits_its_work_group(device_);
    kernels.have_their_sub_groups &= sub_group == 0 || sub_group_size(*kernels.gemv[i], threads) == sub_group;
  }
  for (const Kernel* other : {kernels.gemm, kernels.dequantize, kernels.weigh_inputs, kernels.combine}) {
    kernels.fit_their_work_groups &= other->fits_its_work_group(device_);
  }
  return kernels;
}

Owned<cl_program> Programs::build(const std::string& source, const std::string& options) const {
  const char* text = source.c_str();
  auto program = create("making a program", cl().clCreateProgramWithSource, context_, 1, &text, nullptr);
  const std::string all_options = device_options_ + " " + options;
  const cl_int status = cl().clBuildProgram(program.get(), 1, &device_, all_options.c_str(), nullptr, nullptr);
  if (status != CL_SUCCESS) {
    fail(NYBBLE_DEVICE_ERROR, "OpenCL failed with error {} while building kernels with '{}'. The compiler's log:\n{}",
         status, all_options,
         query<std::string>(cl().clGetProgramBuildInfo, program.get(), device_, CL_PROGRAM_BUILD_LOG));
  }
  return program;
}

const Kernel& Programs::kernel(const char* source, const std::string& options, const char* name, int threads) const {
  const std::string all_options = fmt::format("-DTHREADS={} {}", threads, options);
  const std::lock_guard lock(cache_mutex_);
  Entry& entry = cache_[{source, all_options}];
  if (!entry.program) {
    entry.program = build(std::string(arguments_h) + elements_cl + (source == probe_cl ? "" : dequantizer_cl) + source,
                          all_options);
  }
  return entry.kernels.try_emplace(name, entry.program.get(), name, threads).first->second;
}

// Khronos's sub-groups came with OpenCL C 2.0, and Intel's before it.
std::string Programs::sub_group_options(int size) const {
  if (size == 0) return "";
  if (has_extension(device_, "cl_intel_subgroups")) return fmt::format("-DSUB_GROUP={}", size);
  return fmt::format("-DSUB_GROUP={} -cl-std=CL{}.0", size, version_of(device_) >= 30 ? 3 : 2);
}

// 0 if the driver does not say.
int Programs::sub_group_size(const Kernel& kernel, size_t threads) const {
  using Ask = cl_int (*)(cl_kernel, cl_device_id, cl_uint, size_t, const void*, size_t, void*, size_t*);
  auto* platform = ask<cl_platform_id>(device_, CL_DEVICE_PLATFORM);
  void* function = version_of(device_) >= 21
                       ? dlsym(cl().library, "clGetKernelSubGroupInfo")
                       : cl().clGetExtensionFunctionAddressForPlatform(platform, "clGetKernelSubGroupInfoKHR");
  size_t size = 0;
  if (function != nullptr) {
    reinterpret_cast<Ask>(function)(kernel.handle(), device_, CL_KERNEL_MAX_SUB_GROUP_SIZE_FOR_NDRANGE_KHR,
                                    sizeof threads, &threads, sizeof size, &size, nullptr);
  }
  return static_cast<int>(size);
}

}  // namespace nybble::impl::opencl
