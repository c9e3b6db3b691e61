#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <nybble/packed.hpp>

#include <optional>

#include "formats/fixture.hpp"

namespace nybble::test {
namespace {

using LargeCheckpoint = FilesTest;

size_t private_bytes() {
  const std::string status = read_file("/proc/self/status");
  return std::stoull(status.substr(status.find("VmData:") + 7)) * 1024;
}

// Caps the private memory that the process may add, which catches a peak however brief. Mapped files do not count.
class MemoryCap {
 public:
  explicit MemoryCap(size_t bytes) {
    getrlimit(RLIMIT_DATA, &original_);
    const rlimit capped{private_bytes() + bytes, original_.rlim_max};
    setrlimit(RLIMIT_DATA, &capped);

    const size_t too_much = bytes + (16 << 20);
    void* probe = mmap(nullptr, too_much, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    enforced_ = probe == MAP_FAILED;
    if (!enforced_) munmap(probe, too_much);
  }
  ~MemoryCap() { setrlimit(RLIMIT_DATA, &original_); }
  MemoryCap(const MemoryCap&) = delete;
  MemoryCap& operator=(const MemoryCap&) = delete;

  bool enforced() const { return enforced_; }

 private:
  rlimit original_{};
  bool enforced_;
};

TEST_F(LargeCheckpoint, PacksInLittleMoreMemoryThanItsPackedSize) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "ASan holds on to freed memory";
#endif
  constexpr int64_t layers = 46;
  constexpr int64_t n = 14336;
  constexpr int64_t k = 4096;
  constexpr size_t layer_bytes = n * k / 32 * 18;

  // Every tensor starts at offset 0, so the header is patched to lay them end to end in a sparse file.
  TestTensors tensors;
  for (int64_t i = 0; i < layers; ++i) tensors.push_back({fmt::format("blk.{:02}.weight", i), "Q4_0", {n, k}, ""});
  std::string header = gguf_file(tensors);
  for (int64_t i = 0; i < layers; ++i) {
    constexpr size_t rank_shape_and_type = 4 + 2 * 8 + 4;
    const size_t offset = header.find(tensors[i].name) + tensors[i].name.size() + rank_shape_and_type;
    header.replace(offset, 8, bytes_of<uint64_t>(i * layer_bytes));
  }
  const auto path = folder.write("large.gguf", header);
  std::filesystem::resize_file(path, header.size() + layers * layer_bytes);
  ASSERT_GT(std::filesystem::file_size(path), 1'500'000'000U);

  // Threads are started before the cap, since their stacks count though they are barely touched.
  const Device cpu("cpu");
  const size_t packed_size = layers * pack(Checkpoint(path).layer("blk.00"), cpu).blob().bytes;
  const MemoryCap cap(packed_size + packed_size / 10 + 2 * layer_bytes);
  if (!cap.enforced()) GTEST_SKIP() << "this system does not enforce RLIMIT_DATA";

  const Checkpoint checkpoint(path);
  std::vector<PackedMatrix> packed;
  for (const Entry& entry : checkpoint.entries()) {
    ASSERT_NO_THROW(packed.push_back(pack(checkpoint.layer(entry.name), cpu))) << entry.name;
  }
  EXPECT_EQ(std::ssize(packed), layers);
}

// Once glibc has freed a large block, it serves the next ones from its heap, where a freed one stays as a hole.
TEST_F(LargeCheckpoint, GivesBackTheCodesOfADroppedLayer) {
  constexpr int64_t size = 4096;
  constexpr size_t code_bytes = size * size / 2;
  const std::string blocks(size * size / 32 * 18, '\0');
  const Checkpoint checkpoint(folder.write("layer.gguf", gguf_file({{"blk.weight", "Q4_0", {size, size}, blocks}})));

  checkpoint.layer("blk");
  std::optional first = checkpoint.layer("blk");
  const QuantizedMatrix last = checkpoint.layer("blk");
  const size_t before = private_bytes();
  first.reset();
  EXPECT_LE(private_bytes() + code_bytes / 2, before);
}

}  // namespace
}  // namespace nybble::test
