#include <fcntl.h>
#include <unistd.h>
#include <nybble/device.hpp>

#include <array>
#include <cstdlib>
#include <utility>

#include "cli/program.hpp"

namespace nybble::test {
namespace {

using Usage = Program;

TEST_F(Usage, PrintsTheVersion) { EXPECT_EQ(output_of("--version"), std::string("nybble ") + version() + "\n"); }

TEST_F(Usage, HasHelpForEveryCommand) {
  const std::string overview = output_of("--help");
  for (const std::string command : {"devices", "inspect", "matmul", "check", "bench", "quantize"}) {
    EXPECT_TRUE(contains(overview, "  " + command + " "));
    EXPECT_TRUE(contains(output_of(command + " --help"), "nybble " + command));
  }
}

TEST_F(Usage, ListsEveryDevice) {
  const std::string listing = output_of("devices");
  for (const DeviceInfo& device : devices()) {
    EXPECT_TRUE(contains(listing, device.problem.empty() ? device.description : device.problem));
    EXPECT_EQ(words_of_line(listing, device.name + " ").at(1) == "unusable", !device.problem.empty());
  }
  EXPECT_EQ(words_of_line(listing, Device().info().name + " ").at(1), "default");
}

TEST_F(Usage, AWrongCallExitsWith2) {
  const std::vector<std::pair<const char*, const char*>> calls{
      {"", "a command is needed"},
      {"multiply", "multiply"},
      {"devices --json", "see `nybble devices --help`"},
      {"inspect", "CHECKPOINT is required"},
      {"matmul model --layer a --input x.npy", "--output is required"},
      {"matmul model --layer a --input x.npy --output y.npy --dtype f64", "one of f32, f16, bf16"},
      {"check --device gpu", "'gpu' is not a device name"},
      {"bench --model llama-9b", "one of llama-8b, llama-70b"},
      {"bench --shape 4096", "it must be NxK"},
      {"bench --shape 0x64", "it must be NxK"},
      {"bench --shape 8x8x8", "it must be NxK"},
      {"bench --shape 99999999999999999999x1", "it must be NxK"},
      {"bench --shape 1000000x1000000", "the limit is 2^33 weights"},
      {"bench --batch 0", "--batch has '0'"},
      {"bench --batch=,", "--batch"},
      {"bench --batch 1,many", "--batch has 'many'"},
      {"bench --batch 1000000 --device cpu", "up to 2^30 values"},
      {"bench --group-size 24", "a multiple of 16, or row"},
      {"bench --launch eager", "one of chain, spaced, serial"},
      {"bench --launch spaced --device cpu", "--launch is for CUDA"},
      {"bench --plan magic --device cpu", "no kernel called 'magic'"},
      {"bench model.gguf --shape 8x8", "excludes"},
      {"bench model.gguf --zero-points", "excludes"},
  };
  for (const auto& [arguments, message] : calls) {
    const Result result = run(arguments);
    EXPECT_TRUE(failed_with(result, 2, message)) << arguments;
    EXPECT_EQ(result.out, "") << arguments;
  }
}

TEST_F(Usage, AFailedJobExitsWith1) {
  EXPECT_TRUE(failed_with(run("inspect absent.gguf"), 1, "absent.gguf"));
  EXPECT_TRUE(failed_with(run("check --device cuda:999"), 1, "cuda"));
  EXPECT_TRUE(failed_with(run("devices >/dev/full"), 1, "cannot write the output"));
}

TEST_F(Usage, SaysThatOpenClHasNoDriver) {
  const std::string no_drivers = "OCL_ICD_VENDORS=. OCL_ICD_FILENAMES=";
  EXPECT_TRUE(failed_with(run("check --device opencl", no_drivers), 1, "opencl cannot be used: "));
  EXPECT_EQ(words_of_line(run("devices", no_drivers).out, "opencl ").at(1), "unusable");
}

// That other runs show none is checked by every `output_of`.
TEST_F(Usage, ShowsProgressOnATerminalAndClearsIt) {
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
  if (terminal < 0) GTEST_SKIP() << "this machine has no pseudo-terminals";
  std::array<char, 256> name{};
  ASSERT_EQ(unlockpt(terminal), 0);
  ASSERT_EQ(ptsname_r(terminal, name.data(), name.size()), 0);

  EXPECT_EQ(run(std::string("bench --shape 16x32 --batch 3 --device cpu 2>") + name.data()).status, 0);
  std::string shown;
  for (char letter = 0; read(terminal, &letter, 1) == 1;) shown += letter;
  close(terminal);
  EXPECT_EQ(shown, "\r\033[K[1/2] 16x32: preparing the weights\r\033[K[2/2] 16x32: timing batch 3\r\033[K");
}

}  // namespace
}  // namespace nybble::test
