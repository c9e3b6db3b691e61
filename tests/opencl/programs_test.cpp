#include "opencl/programs.hpp"

#include <gtest/gtest.h>

#include "core/error.hpp"
#include "opencl/discovery.hpp"

namespace nybble::impl::opencl {
namespace {

TEST(OpenClPrograms, AFailedBuildCarriesTheLog) {
  if (device_ids().empty()) GTEST_SKIP() << "there is no OpenCL device";
  cl_device_id device = device_ids().front();
  const auto context = create("making a context", cl().clCreateContext, nullptr, 1, &device, nullptr, nullptr);
  try {
    Programs(context.get(), device).build("kernel void broken() { never_declared = 1; }", "");
    FAIL() << "it was built";
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), NYBBLE_DEVICE_ERROR);
    EXPECT_NE(std::string(error.what()).find("never_declared"), std::string::npos) << error.what();
  }
}

}  // namespace
}  // namespace nybble::impl::opencl
