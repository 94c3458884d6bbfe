// Which devices the process sees, and which is each thread's current one.
#include "simulation.h"

#include <algorithm>
#include <optional>
#include <sstream>

namespace simulation {
namespace {

thread_local int thread_device = 0;
auto& fixed_devices = *new std::optional<std::vector<int>>;

// Returns the physical index of each device that the environment makes visible now.
std::vector<int> read_visible_devices() {
  const char* setting = getenv("SIMULATED_CUDA_GPUS");
  int installed = setting ? atoi(setting) : 0;
  std::vector<int> devices;
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) {
    for (int index = 0; index < installed; index++) {
      devices.push_back(index);
    }
    return devices;
  }
  // As in CUDA, the list ends at the first entry that names no device.
  std::istringstream entries(visible);
  for (std::string entry; std::getline(entries, entry, ',');) {
    int index = -1;
    if (sscanf(entry.c_str(), "%d", &index) != 1 || index < 0 || index >= installed) {
      break;
    }
    if (std::count(devices.begin(), devices.end(), index)) {
      return {};
    }
    devices.push_back(index);
  }
  return devices;
}

// CUDA reads the environment once, when it is first used, which may be long after torch was imported.
const std::vector<int>& visible_devices() {
  Lock lock(mutex());
  if (!fixed_devices) {
    fixed_devices = read_visible_devices();
  }
  return *fixed_devices;
}

}  // namespace

int device_count() {
  return visible_devices().size();
}

int current_device() {
  return thread_device;
}

void set_current_device(int device) {
  thread_device = device;
}

int index_of(c10::Device device) {
  return device.has_index() ? device.index() : thread_device;
}

extern "C" int64_t simulation_device_count() {
  return device_count();
}

// Like NVML, this counts the devices without fixing which are visible.
extern "C" int64_t simulation_peek_device_count() {
  return read_visible_devices().size();
}

extern "C" int64_t simulation_physical_index(int64_t device) {
  return visible_devices()[device];
}

extern "C" void simulation_forget_devices() {
  fixed_devices.reset();
}

}  // namespace simulation
