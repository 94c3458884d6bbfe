// A `cuda` device for a CPU build of torch. This header declares what the source files need from each other.
//
// A kernel is the CPU's kernel, and it runs at once, on the thread that launches it. Streams therefore never change
// a result. They are vector clocks, which tell whether a real device would have had to run two kernels in this order.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace simulation {

using at::Tensor;
using torch::jit::Stack;

// process.cpp

// One mutex guards all shared state. No tensor may be destroyed under it, since that can take Python's GIL.
std::recursive_mutex& mutex();
using Lock = std::lock_guard<std::recursive_mutex>;

// Blocks until `is_ready`, which runs under the mutex, is true. The caller must not hold the mutex.
void block_until(const std::function<bool()>& is_ready);
void wake_blocked_threads();

// Prints a fault, and appends it to the file that the tests check.
void report_fault(const std::string& message);

// Runs `action` for a caller in Python, and returns the message of its error, or null.
const char* error_of(const std::function<void()>& action);

// devices.cpp

int device_count();
int current_device();
void set_current_device(int device);
int index_of(c10::Device device);

// streams.cpp

using StreamKey = std::pair<int, int>;  // the device, and the stream's id there; id 0 is the default stream
using Clock = std::map<StreamKey, int64_t>;  // for each stream, how many of its kernels come before this point

enum class Wait {
  kFlagged,  // torch.cuda.set_sync_debug_mode reports it
  kSilent,
};

StreamKey key_of(const c10::Stream& stream);
StreamKey current_stream(int device);
std::string describe(StreamKey stream);
Clock clock_of(StreamKey stream);
bool includes(const Clock& clock, StreamKey stream, int64_t tick);

// Counts one more kernel on the stream, and returns its tick.
int64_t advance(StreamKey stream);
// Makes all later work on `waiting` follow the work that `awaited` has now.
void order_after(StreamKey waiting, StreamKey awaited);
// Returns whether the kernel with this tick on `earlier` must end before the next kernel on `later` begins.
bool is_ordered(StreamKey earlier, int64_t tick, StreamKey later);
// Makes the host wait for the stream.
void wait_for_stream(StreamKey stream, Wait kind);

// memory.cpp

// The memory that graphs allocate from. All that it ever needed at once stays reserved for as long as it lives.
struct Pool {
  explicit Pool(int device) : device(device) {}
  ~Pool();

  int device;
  int64_t allocated = 0;
  int64_t reserved = 0;
};

// One kernel's use of the bytes [begin, end) of a block.
struct Use {
  size_t begin;
  size_t end;
  bool writes;
  StreamKey stream;
  int64_t tick;
  const char* kernel;
};

// One allocation. Graphs and transfers keep a block after torch has freed it, so their pointers never dangle.
struct Block {
  Block(size_t size, StreamKey home);
  ~Block();

  void* unaligned;
  char* data;
  size_t size;
  StreamKey home;  // the stream that allocated it, which may reuse it as soon as it is freed
  std::set<StreamKey> recorded;  // the streams that were passed to record_stream
  std::vector<Use> uses;
  std::shared_ptr<Pool> pool;
  int64_t graph = 0;  // the id of the graph whose capture allocated it, if any
  bool freed = false;
};

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* pointer);
std::shared_ptr<Block> block_of(const c10::DataPtr& pointer);
void record_stream(const c10::DataPtr& pointer, const c10::Stream& stream);

// races.cpp

// The bytes [begin, end) of a block, which a kernel is about to use.
struct Access {
  std::shared_ptr<Block> block;
  size_t begin;
  size_t end;
  bool writes;
};

void add_access(std::vector<Access>& accesses, const Tensor& tensor, bool writes);
// Puts a kernel on the stream, and returns its tick. It raises if the kernel races with one on another stream.
int64_t enqueue(const char* kernel, const std::vector<Access>& accesses, StreamKey stream);
// Reports a fault if another stream may still use a block that is being freed.
void check_free(const Block& block);

// transfers.cpp

bool has_unfinished_transfer(const Clock& clock);
// Blocks until no receive has yet to fill any of these bytes.
void await_receives(const std::vector<Access>& accesses);

// generators.cpp

// As with Philox, a seed and an offset are the whole state.
struct RandomState {
  uint64_t seed = c10::default_rng_seed_val;
  uint64_t offset = 0;
};

// What a random kernel draws from. Under capture, `offset` counts from the start of the graph.
struct Draw {
  std::shared_ptr<RandomState> state;
  uint64_t offset = 0;
};

at::Generator new_generator(int device);
const at::Generator& default_generator(int device);
Draw next_draw(const at::Generator& generator);
at::Generator host_generator(uint64_t seed, uint64_t offset);

// rules.cpp

bool is_copy(const c10::OperatorHandle& op);
bool writes_argument(const c10::OperatorHandle& op, size_t position);
// Returns the device that runs the kernel. It raises if the tensors are on devices that CUDA cannot mix.
int device_of_kernel(const c10::OperatorHandle& op, const Stack& arguments);
// Returns how the host waits for the device in this call, if it does.
std::optional<Wait> wait_of_kernel(const c10::OperatorHandle& op, const Stack& arguments);

// kernels.cpp

// A call of a CPU kernel, whose tensors are views of the device's memory.
struct Launch {
  c10::OperatorHandle op;
  Stack arguments;
  std::vector<Access> accesses;
  size_t generator_position = 0;
  Draw draw;  // its state is null unless the kernel is random
  std::vector<Tensor> outputs;  // under capture, where the kernel's new tensors were put
};

// Returns the defined tensors in an argument or a result, which may be a list.
std::vector<Tensor> tensors_in(const c10::IValue& value);
// Serves as the CUDA kernel of any operator that has a CPU kernel.
void launch_kernel(const c10::OperatorHandle& op, Stack* stack);
// Runs a captured kernel again, into the same memory.
void run_again(const Launch& launch);

// graphs.cpp

struct Graph {
  int64_t id;
  StreamKey origin;
  std::shared_ptr<Pool> pool;
  std::vector<Launch> launches;
  std::map<std::shared_ptr<RandomState>, uint64_t> offsets;  // how far one replay advances each generator
  bool invalidated = false;
};

// Returns the graph that the stream is being captured into, or null.
Graph* capture_on(StreamKey stream);
// Makes the stream part of the capture with this id, if that is still going on.
void join_capture(StreamKey stream, int64_t graph);
// If the stream is being captured, spoils the capture and raises, as CUDA does for a call that cannot be recorded.
void forbid_capture(StreamKey stream);
void check_capture_is_valid(const Graph& graph);

}  // namespace simulation
