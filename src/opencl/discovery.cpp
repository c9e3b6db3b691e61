#include "opencl/discovery.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "opencl/device.hpp"

namespace nybble::impl::opencl {
namespace {

// Some emulators of other hardware claim every type.
bool is_gpu(cl_device_id device) {
  cl_device_type type = 0;
  cl().clGetDeviceInfo(device, CL_DEVICE_TYPE, sizeof type, &type, nullptr);
  return (type & (CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_CPU)) == CL_DEVICE_TYPE_GPU;
}

// A platform that fails, as one whose hardware is absent does, has none.
template <class Id, class Function, class... Arguments>
std::vector<Id> list_ids(Function function, Arguments... arguments) {
  cl_uint count = 0;
  if (function(arguments..., 0, nullptr, &count) != CL_SUCCESS || count == 0) return {};
  std::vector<Id> ids(count);
  return function(arguments..., count, ids.data(), nullptr) == CL_SUCCESS ? ids : std::vector<Id>{};
}

std::string problem_of(cl_device_id device) {
  if (version_of(device) < 12) {
    return fmt::format("it has {}, and nybble needs 1.2", ask<std::string>(device, CL_DEVICE_VERSION));
  }
  if (ask<std::string>(device, CL_DEVICE_VERSION).find("PoCL") != std::string::npos &&
      ask<std::string>(device, CL_DRIVER_VERSION).starts_with("5.")) {
    return "PoCL 5 now and then compiles nybble's kernels wrongly; 3.1 and 7.1 work";
  }
  if (ask<cl_bool>(device, CL_DEVICE_AVAILABLE) == CL_FALSE) return "its driver says that it is not available";
  if (ask<cl_bool>(device, CL_DEVICE_COMPILER_AVAILABLE) == CL_FALSE) return "its driver has no compiler";
  if (ask<cl_bool>(device, CL_DEVICE_ENDIAN_LITTLE) == CL_FALSE) return "it is big-endian";
  if (ask<std::string>(device, CL_DEVICE_PROFILE) != "FULL_PROFILE" && !has_extension(device, "cles_khr_int64")) {
    return "it has no 64-bit integers";
  }
  const Traits traits = traits_of(device);
  if (traits.max_threads >= least_threads && traits.local_bytes >= least_local_bytes) return "";
  return fmt::format("its work-groups have {} items and {} bytes of local memory, and nybble needs {} and {}",
                     traits.max_threads, traits.local_bytes, least_threads, least_local_bytes);
}

}  // namespace

bool has_extension(cl_device_id device, const std::string& name) {
  return fmt::format(" {} ", ask<std::string>(device, CL_DEVICE_EXTENSIONS)).find(fmt::format(" {} ", name)) !=
         std::string::npos;
}

int version_of(cl_device_id device) {
  const auto text = ask<std::string>(device, CL_DEVICE_VERSION);  // "OpenCL 1.2 ..."
  return text.size() < 10 ? 0 : (text[7] - '0') * 10 + text[9] - '0';
}

const std::vector<cl_device_id>& device_ids() {
  static const std::vector<cl_device_id> ids = [] {
    std::vector<cl_device_id> found;
    if (!cl().loaded()) return found;
    for (cl_platform_id platform : list_ids<cl_platform_id>(cl().clGetPlatformIDs)) {
      const auto own = list_ids<cl_device_id>(cl().clGetDeviceIDs, platform, CL_DEVICE_TYPE_ALL);
      found.insert(found.end(), own.begin(), own.end());
    }
    std::stable_partition(found.begin(), found.end(), is_gpu);
    return found;
  }();
  return ids;
}

// A sub-device is not listed, and has the bare name.
DeviceInfo describe_device(cl_device_id device) {
  const auto index = static_cast<int>(std::ranges::find(device_ids(), device) - device_ids().begin());
  const bool listed = index < std::ssize(device_ids());
  DeviceInfo info{
      NYBBLE_BACKEND_OPENCL, listed ? index : -1, listed ? fmt::format("opencl:{}", index) : "opencl", "", "",
      is_gpu(device)};
  // One broken driver must not hide the other devices.
  try {
    info.description =
        fmt::format("{}, OpenCL {:.1f}, {} compute units, {} GiB", ask<std::string>(device, CL_DEVICE_NAME),
                    version_of(device) / 10.0, ask<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS),
                    ask<cl_ulong>(device, CL_DEVICE_GLOBAL_MEM_SIZE) >> 30);
    info.problem = problem_of(device);
  } catch (const Error& error) {
    info.problem = error.what();
  }
  return info;
}

const std::vector<DeviceInfo>& list_devices() {
  static const std::vector<DeviceInfo> devices = [] {
    std::vector<DeviceInfo> found(device_ids().size());
    std::ranges::transform(device_ids(), found.begin(), describe_device);
    if (!found.empty()) return found;
    found.push_back({NYBBLE_BACKEND_OPENCL, 0, "opencl", "",
                     cl().loaded() ? "no OpenCL driver is installed, or none has a device"
                                   : fmt::format("no OpenCL 1.2 loader ({}) is installed", Driver::file)});
    return found;
  }();
  return devices;
}

Traits traits_of(cl_device_id device) {
  constexpr int64_t pixel_bytes = 16;
  constexpr size_t most = size_t{1} << 30;  // which an int can index
  const bool has_images = ask<cl_bool>(device, CL_DEVICE_IMAGE_SUPPORT) == CL_TRUE;
  const size_t pixels = has_images ? ask<size_t>(device, CL_DEVICE_IMAGE_MAX_BUFFER_SIZE) : 0;
  return {.compute_units = static_cast<int>(ask<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS)),
          .max_threads = static_cast<int>(std::min(most, ask<size_t>(device, CL_DEVICE_MAX_WORK_GROUP_SIZE))),
          .local_bytes = static_cast<int64_t>(ask<cl_ulong>(device, CL_DEVICE_LOCAL_MEM_SIZE)),
          .max_image_bytes = static_cast<int64_t>(std::min(most, pixels)) * pixel_bytes,
          // An Adreno's first-level cache serves only images.
          .images_are_faster = ask<std::string>(device, CL_DEVICE_VENDOR) == "QUALCOMM"};
}

}  // namespace nybble::impl::opencl
