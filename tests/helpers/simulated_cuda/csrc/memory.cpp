// The allocators of device memory and of pinned memory, and the counts that torch's memory statistics read.
//
// As in torch's caching allocator, sizes are rounded up, and what a stream has freed stays reserved for that stream
// until the cache is emptied. There are no segments, so there is no fragmentation.
#include "simulation.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>

namespace simulation {
namespace {

constexpr size_t kGranularity = 512;

struct StreamMemory {
  int64_t allocated = 0;  // without what graphs' pools hold
  int64_t peak = 0;
  int64_t reserved = 0;
};

struct DeviceMemory {
  c10::CachingDeviceAllocator::DeviceStats stats;
  std::map<int, StreamMemory> streams;

  auto& allocated() {
    return stats.allocated_bytes[0];
  }

  auto& reserved() {
    return stats.reserved_bytes[0];
  }

  void empty_cache() {
    for (auto& [id, stream] : streams) {
      reserved().decrease(stream.reserved - stream.allocated);
      stream.reserved = stream.allocated;
    }
  }
};

auto& device_memory = *new std::map<int, DeviceMemory>;
auto& pinned_sizes = *new std::map<const char*, size_t>;

int64_t total_bytes() {
  const char* setting = getenv("SIMULATED_CUDA_MEMORY");
  return setting ? atoll(setting) : int64_t{80} << 30;
}

int64_t rounded(size_t size) {
  return (size + kGranularity - 1) / kGranularity * kGranularity;
}

// Takes `size` bytes from a stream's cache or from a pool, which grows if it must and the device has room.
template <class Cache>
void take_from(Cache& cache, int64_t size, int device) {
  DeviceMemory& memory = device_memory[device];
  auto growth = [&] { return std::max<int64_t>(cache.allocated + size - cache.reserved, 0); };
  auto fits = [&] { return !growth() || memory.reserved().current + growth() <= total_bytes(); };
  if (!fits()) {
    memory.empty_cache();
  }
  if (!fits()) {
    memory.stats.num_ooms++;
    TORCH_CHECK_WITH(
        OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", size, " bytes. Simulated GPU ", device,
        " has a total capacity of ", total_bytes(), " bytes, of which ", memory.reserved().current, " are in use.");
  }
  memory.reserved().increase(growth());
  cache.reserved += growth();
  cache.allocated += size;
  memory.allocated().increase(size);
  memory.stats.allocation[0].increase(1);
}

void free_block(void* context) {
  Lock lock(mutex());
  std::unique_ptr<std::shared_ptr<Block>> owner(static_cast<std::shared_ptr<Block>*>(context));
  Block& block = **owner;
  DeviceMemory& memory = device_memory[block.home.first];
  memory.allocated().decrease(rounded(block.size));
  memory.stats.allocation[0].decrease(1);
  block.freed = true;
  if (block.pool) {
    block.pool->allocated -= rounded(block.size);
    block.pool.reset();
  } else {
    memory.streams[block.home.second].allocated -= rounded(block.size);
    check_free(block);
  }
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    c10::Device device(c10::kCUDA, current_device());
    if (size == 0) {
      return {nullptr, device};
    }
    Lock lock(mutex());
    StreamKey stream = current_stream(device.index());
    std::shared_ptr<Block> block;
    if (Graph* graph = capture_on(stream)) {
      take_from(*graph->pool, rounded(size), device.index());
      block = std::make_shared<Block>(size, stream);
      block->pool = graph->pool;
      block->graph = graph->id;
    } else {
      StreamMemory& cache = device_memory[device.index()].streams[stream.second];
      take_from(cache, rounded(size), device.index());
      cache.peak = std::max(cache.peak, cache.allocated);
      block = std::make_shared<Block>(size, stream);
      // On a real device, the stream's earlier kernels may still be using this memory for another tensor.
      block->uses.push_back({0, size, true, stream, advance(stream), "the allocation"});
    }
    return {block->data, new std::shared_ptr<Block>(block), free_block, device};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    memcpy(target, source, size);
  }

  bool initialized() override {
    return true;
  }

  void emptyCache(c10::MempoolId_t) override {
    Lock lock(mutex());
    for (auto& [device, memory] : device_memory) {
      memory.empty_cache();
    }
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    record_stream(pointer, stream);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    Lock lock(mutex());
    auto stats = device_memory[device].stats;
    stats.active_bytes = stats.allocated_bytes;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    Lock lock(mutex());
    DeviceMemory& memory = device_memory[device];
    memory.allocated().reset_accumulated();
    memory.reserved().reset_accumulated();
    memory.stats.allocation[0].reset_accumulated();
    memory.stats.num_ooms = 0;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    Lock lock(mutex());
    DeviceMemory& memory = device_memory[device];
    memory.allocated().reset_peak();
    memory.reserved().reset_peak();
    memory.stats.allocation[0].reset_peak();
    for (auto& [id, stream] : memory.streams) {
      stream.peak = stream.allocated;
    }
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    Lock lock(mutex());
    return {std::max<int64_t>(total_bytes() - device_memory[device].reserved().current, 0), total_bytes()};
  }
};

void free_pinned(void* pointer) {
  Lock lock(mutex());
  pinned_sizes.erase(static_cast<char*>(pointer));
  free(pointer);
}

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    size_t padded = rounded(size + 1);  // so that an empty tensor has an address too
    void* pointer = aligned_alloc(kGranularity, padded);
    TORCH_CHECK(pointer, "The host has no room for ", size, " bytes of pinned memory.");
    Lock lock(mutex());
    pinned_sizes[static_cast<char*>(pointer)] = padded;
    return {pointer, pointer, free_pinned, c10::Device(c10::kCPU)};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    memcpy(target, source, size);
  }
};

}  // namespace

Pool::~Pool() {
  Lock lock(mutex());
  device_memory[device].reserved().decrease(reserved);
}

// With calloc, a large block costs the host nothing until it is written.
Block::Block(size_t size, StreamKey home) : unaligned(calloc(size + kGranularity, 1)), size(size), home(home) {
  TORCH_CHECK(unaligned, "The host has no room for ", size, " bytes of simulated device memory.");
  data = reinterpret_cast<char*>(rounded(reinterpret_cast<size_t>(unaligned)));
}

Block::~Block() {
  free(unaligned);
}

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* pointer) {
  Lock lock(mutex());
  const char* address = static_cast<const char*>(pointer);
  auto next = pinned_sizes.upper_bound(address);
  if (next == pinned_sizes.begin()) {
    return false;
  }
  auto [start, size] = *std::prev(next);
  return address < start + size;
}

std::shared_ptr<Block> block_of(const c10::DataPtr& pointer) {
  if (pointer.get_deleter() != free_block) {
    return nullptr;
  }
  return *static_cast<std::shared_ptr<Block>*>(pointer.get_context());
}

void record_stream(const c10::DataPtr& pointer, const c10::Stream& stream) {
  Lock lock(mutex());
  if (auto block = block_of(pointer)) {
    block->recorded.insert(key_of(stream));
  }
}

extern "C" const char* simulation_resize_storage(c10::StorageImpl* storage, int64_t size) {
  return error_of([&] {
    c10::DeviceGuard guard(storage->device());
    c10::DataPtr resized = device_allocator()->allocate(size);
    auto old = block_of(storage->data_ptr());
    if (size_t kept = std::min<size_t>(size, storage->nbytes()); old && kept > 0) {
      std::vector<Access> accesses = {{old, 0, kept, false}};
      enqueue("UntypedStorage.resize_", accesses, current_stream(current_device()));
      await_receives(accesses);
      memcpy(resized.get(), old->data, kept);
    }
    storage->set_data_ptr_noswap(std::move(resized));
    storage->set_nbytes(size);
  });
}

extern "C" int64_t simulation_total_bytes() {
  return total_bytes();
}

extern "C" int64_t simulation_stream_peak(int64_t device, int64_t stream) {
  Lock lock(mutex());
  return device_memory[device].streams[stream].peak;
}

}  // namespace simulation
