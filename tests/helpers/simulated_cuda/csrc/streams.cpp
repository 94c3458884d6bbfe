// Streams and events as vector clocks, the host's waits, and the interface through which torch reaches them.
#include "simulation.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>

namespace simulation {
namespace {

constexpr int kPooledStreams = 32;  // torch hands out this many streams in turn, so the 33rd is the first again
enum SyncDebugMode { kDefault, kWarn, kError };

auto& stream_clocks = *new std::map<StreamKey, Clock>;
auto& host_clock = *new Clock;  // the work that the host knows to have ended, which precedes all later launches
auto& streams_handed_out = *new std::map<int, int>;
thread_local int thread_streams[128] = {};  // the id of the current stream, by device
std::atomic<int64_t> sync_debug_mode = kDefault;
std::atomic<int64_t> wait_count = 0;

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
  int64_t graph = 0;  // the capture that it was recorded in, if any
};

void merge(Clock& into, const Clock& other) {
  for (const auto& [stream, tick] : other) {
    into[stream] = std::max(into[stream], tick);
  }
}

void wait_for_clock(const Clock& clock) {
  wait_count++;
  block_until([&] { return !has_unfinished_transfer(clock); });
  Lock lock(mutex());
  merge(host_clock, clock);
}

// Kernels end at once, so only a transfer can be unfinished. A host that sees the work done may rely on that.
bool poll_clock(const Clock& clock) {
  Lock lock(mutex());
  if (has_unfinished_transfer(clock)) {
    return false;
  }
  merge(host_clock, clock);
  return true;
}

Clock clock_for_host(void* handle) {
  Lock lock(mutex());
  if (!handle) {
    return {};
  }
  const auto* event = static_cast<Event*>(handle);
  TORCH_CHECK(!event->graph, "CUDA error: operation not permitted on an event last recorded in a capturing stream");
  return event->clock;
}

c10::Stream make_stream(int device, int id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, device), id);
}

class DeviceGuardImpl final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override {
    return c10::kCUDA;
  }

  c10::DeviceIndex deviceCount() const noexcept override {
    return device_count();
  }

  c10::Device getDevice() const override {
    return c10::Device(c10::kCUDA, current_device());
  }

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(index_of(device) < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    set_current_device(index_of(device));
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return make_stream(index_of(device), thread_streams[index_of(device)]);
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return make_stream(index_of(device), 0);
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    Lock lock(mutex());
    return make_stream(index_of(device), 1 + streams_handed_out[index_of(device)]++ % kPooledStreams);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream previous = getStream(stream.device());
    thread_streams[stream.device_index()] = stream.id();
    return previous;
  }

  bool queryStream(const c10::Stream& stream) const override {
    forbid_capture(key_of(stream));
    return poll_clock(clock_of(key_of(stream)));
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    wait_for_stream(key_of(stream), Wait::kFlagged);
  }

  // This has no `override`, since older releases of torch lack the method.
  bool isStreamCapturing(const c10::Stream& stream) const {
    return capture_on(key_of(stream)) != nullptr;
  }

  void synchronizeDevice(const c10::DeviceIndex index) const override {
    int device = index_of(c10::Device(c10::kCUDA, index));
    Clock everything;
    for (int id = 0; id <= kPooledStreams; id++) {
      forbid_capture({device, id});
      merge(everything, clock_of({device, id}));
    }
    wait_for_clock(everything);
  }

  void record(void** handle, const c10::Stream& stream, const c10::DeviceIndex device, const c10::EventFlag)
      const override {
    TORCH_CHECK(
        device == -1 || device == stream.device_index(),
        "Event device index ", int(device), " does not match recording stream's device index ",
        int(stream.device_index()), ".");
    Lock lock(mutex());
    if (!*handle) {
      *handle = new Event;
    }
    const Graph* graph = capture_on(key_of(stream));
    *static_cast<Event*>(*handle) = {clock_of(key_of(stream)), std::chrono::steady_clock::now(), graph ? graph->id : 0};
  }

  void block(void* handle, const c10::Stream& stream) const override {
    if (!handle) {
      return;
    }
    Lock lock(mutex());
    const auto* event = static_cast<Event*>(handle);
    join_capture(key_of(stream), event->graph);
    merge(stream_clocks[key_of(stream)], event->clock);
  }

  bool queryEvent(void* handle) const override {
    return poll_clock(clock_for_host(handle));
  }

  void synchronizeEvent(void* handle) const override {
    wait_for_clock(clock_for_host(handle));
  }

  double elapsedTime(void* start, void* end, const c10::DeviceIndex) const override {
    Lock lock(mutex());
    auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  void destroyEvent(void* handle, const c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(handle);
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& stream) const override {
    record_stream(pointer, stream);
  }
};

c10::impl::DeviceGuardImplRegistrar guard_registration(c10::kCUDA, new DeviceGuardImpl);

}  // namespace

StreamKey key_of(const c10::Stream& stream) {
  return {stream.device_index(), stream.id()};
}

StreamKey current_stream(int device) {
  return {device, thread_streams[device]};
}

std::string describe(StreamKey stream) {
  return c10::str("stream ", stream.second, " of cuda:", stream.first);
}

Clock clock_of(StreamKey stream) {
  Lock lock(mutex());
  return stream_clocks[stream];
}

bool includes(const Clock& clock, StreamKey stream, int64_t tick) {
  auto entry = clock.find(stream);
  return entry != clock.end() && entry->second >= tick;
}

int64_t advance(StreamKey stream) {
  Lock lock(mutex());
  return ++stream_clocks[stream][stream];
}

void order_after(StreamKey waiting, StreamKey awaited) {
  Lock lock(mutex());
  merge(stream_clocks[waiting], stream_clocks[awaited]);
}

bool is_ordered(StreamKey earlier, int64_t tick, StreamKey later) {
  Lock lock(mutex());
  return earlier == later || includes(stream_clocks[later], earlier, tick) || includes(host_clock, earlier, tick);
}

void wait_for_stream(StreamKey stream, Wait kind) {
  // Torch checks this before it calls CUDA, so the error leaves a capture intact.
  if (kind == Wait::kFlagged) {
    TORCH_CHECK(sync_debug_mode != kError, "called a synchronizing CUDA operation");
    if (sync_debug_mode == kWarn) {
      TORCH_WARN("called a synchronizing CUDA operation");
    }
  }
  forbid_capture(stream);
  wait_for_clock(clock_of(stream));
}

extern "C" int64_t simulation_waits() {
  return wait_count;
}

extern "C" int64_t simulation_sync_debug_mode() {
  return sync_debug_mode;
}

extern "C" void simulation_set_sync_debug_mode(int64_t mode) {
  sync_debug_mode = mode;
}

}  // namespace simulation
