// libFuzzer's entry points.
#include <fstream>

#include "fuzz/fuzz.hpp"

// If the first argument is a folder, it is the corpus, and gets the seeds.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  if (*count < 2 || !std::filesystem::is_directory((*arguments)[1])) return 0;
  const std::filesystem::path corpus = (*arguments)[1];
  int number = 0;
  for (const std::string& seed : nybble::fuzz::seeds()) {
    std::ofstream(corpus / ("seed-" + std::to_string(++number)), std::ios::binary) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const nybble::test::TemporaryFolder folder;
  nybble::fuzz::feed({reinterpret_cast<const char*>(data), size}, folder);
  return 0;
}
