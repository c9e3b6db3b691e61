#include "cli/program.hpp"

#include <fmt/core.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <sstream>

namespace nybble::test {

Result Program::run(const std::string& arguments, const std::string& before) const {
  const std::string out = streams_.path() / "out";
  const std::string err = streams_.path() / "err";
  const std::string command = fmt::format("cd '{}' && {} '{}' >'{}' 2>'{}' {}", folder_.path().string(), before,
                                          NYBBLE_PROGRAM, out, err, arguments);
  const int status = std::system(command.c_str());  // NOLINT(cert-env33-c,concurrency-mt-unsafe)
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(out), read_file(err)};
}

std::string Program::output_of(const std::string& arguments) const {
  const Result result = run(arguments);
  EXPECT_EQ(result.status, 0) << arguments << '\n' << result.out;
  EXPECT_EQ(result.err, "") << arguments;
  return result.out;
}

Result Program::run_with_fault(const std::string& arguments, const std::string& fault) const {
  return run(arguments + " --device cpu",
             fmt::format("FAULT={} LD_PRELOAD='{}' ASAN_OPTIONS=\"$ASAN_OPTIONS:verify_asan_link_order=0\"", fault,
                         NYBBLE_FAULTY_MATMUL));
}

testing::AssertionResult contains(std::string_view text, std::string_view part) {
  if (text.find(part) != std::string_view::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "\"" << part << "\" is not in:\n" << text;
}

testing::AssertionResult failed_with(const Result& result, int status, std::string_view message) {
  if (result.status != status || !result.err.starts_with("nybble: ") || std::ranges::count(result.err, '\n') != 1) {
    return testing::AssertionFailure() << "status " << result.status << ", and on standard error:\n" << result.err;
  }
  return contains(result.err, message);
}

std::vector<std::string> words_of_line(const std::string& text, std::string_view start) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    if (line.starts_with(start)) return {std::istream_iterator<std::string>(words), {}};
  }
  ADD_FAILURE() << "no line starts with \"" << start << "\" in:\n" << text;
  return {};
}

}  // namespace nybble::test
