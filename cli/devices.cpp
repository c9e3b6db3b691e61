#include "commands.hpp"
#include "text.hpp"

namespace nybble::cli {

void run_devices() {
  const std::string chosen = Device("auto").info().name;
  Table table({{"device"}, {"status"}, {"details"}});
  for (const DeviceInfo& device : devices()) {
    if (device.problem.empty()) {
      table.add({device.name, device.name == chosen ? "default" : "usable", device.description});
    } else {
      table.add(
          {device.name, "unusable", device.description + (device.description.empty() ? "" : ": ") + device.problem});
    }
  }
  table.print();
}

}  // namespace nybble::cli
