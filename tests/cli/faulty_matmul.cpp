// Stands in front of the library's nybble_matmul on the CPU, and spoils it as the variable FAULT says.
#include <dlfcn.h>
#include <nybble/matmul.h>

#include <cstdlib>
#include <string_view>

nybble_status nybble_matmul(const nybble_view* x, const nybble_packed* w, const nybble_view* y,
                            const nybble_matmul_options* options) {
  static const auto real = reinterpret_cast<decltype(&nybble_matmul)>(dlsym(RTLD_NEXT, "nybble_matmul"));
  static int calls = 0;
  const char* variable = std::getenv("FAULT");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view fault = variable != nullptr ? variable : "";

  nybble_matmul_options changed = *options;
  if (fault == "one_percent_off") changed.alpha *= 1.01F;
  if (fault == "idle_after_warm_up" && ++calls > 3) return NYBBLE_OK;
  return real(x, w, y, &changed);
}
