#pragma once

#include <gtest/gtest.h>

#include <string>
#include <string_view>
#include <vector>

#include "support/temporary_folder.hpp"

namespace nybble::test {

struct Result {
  int status = -1;
  std::string out;
  std::string err;
};

// Runs the real program, in a folder of its own.
class Program : public testing::Test {
 protected:
  // The arguments are in the shell's syntax. `before` stands before the program's name, as an assignment would.
  Result run(const std::string& arguments, const std::string& before = "") const;

  // The standard output of a run that must succeed and print no error.
  std::string output_of(const std::string& arguments) const;

  // With one of the faults of faulty_matmul.cpp.
  Result run_with_fault(const std::string& arguments, const std::string& fault) const;

  const TemporaryFolder& folder() const { return folder_; }

 private:
  TemporaryFolder folder_;
  TemporaryFolder streams_;
};

testing::AssertionResult contains(std::string_view text, std::string_view part);

// The run ended with this status, and with one line on standard error that holds `message`.
testing::AssertionResult failed_with(const Result& result, int status, std::string_view message);

// The words of the first line that starts with `start`.
std::vector<std::string> words_of_line(const std::string& text, std::string_view start);

}  // namespace nybble::test
