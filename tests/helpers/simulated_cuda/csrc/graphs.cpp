// CUDA graphs. A graph is the list of the kernels that were launched during its capture, with their addresses.
#include "simulation.h"

#include <cstring>

namespace simulation {
namespace {

auto& graphs = *new std::map<int64_t, std::unique_ptr<Graph>>;
auto& captures = *new std::map<StreamKey, Graph*>;
auto& pools = *new std::map<std::pair<int, int64_t>, std::weak_ptr<Pool>>;  // by device and handle

Graph& graph_with(int64_t id) {
  Lock lock(mutex());
  auto entry = graphs.find(id);
  TORCH_CHECK(entry != graphs.end(), "This CUDAGraph has no preceding successful capture.");
  return *entry->second;
}

std::shared_ptr<Pool> pool_with(int device, int64_t handle) {
  std::shared_ptr<Pool> pool = pools[{device, handle}].lock();
  if (!pool) {
    pool = std::make_shared<Pool>(device);
    pools[{device, handle}] = pool;
  }
  return pool;
}

// Ends the capture on all its streams, and returns whether its first stream had waited for the work of the others.
bool release_streams(const Graph& graph) {
  bool joined = true;
  std::erase_if(captures, [&](const auto& entry) {
    auto [stream, capture] = entry;
    if (capture == &graph && !is_ordered(stream, clock_of(stream)[stream], graph.origin)) {
      joined = false;
    }
    return capture == &graph;
  });
  return joined;
}

// The kernels had to run for their results to have shapes. On a real device, those have no values before a replay.
void erase_results(const Graph& graph) {
  for (const Launch& launch : graph.launches) {
    for (const Access& access : launch.accesses) {
      if (access.block->graph == graph.id) {
        memset(access.block->data + access.begin, 0, access.end - access.begin);
      }
    }
  }
}

void check_memory_is_alive(const Launch& launch) {
  Lock lock(mutex());
  for (const Access& access : launch.accesses) {
    if (access.block->freed && !access.block->graph) {
      std::string message = c10::str("A graph replays ", launch.op.schema().name(), " on a tensor that was freed.");
      report_fault(message);
      TORCH_CHECK(false, message);
    }
  }
}

}  // namespace

Graph* capture_on(StreamKey stream) {
  Lock lock(mutex());
  auto entry = captures.find(stream);
  return entry == captures.end() ? nullptr : entry->second;
}

void join_capture(StreamKey stream, int64_t id) {
  Lock lock(mutex());
  auto entry = graphs.find(id);
  if (entry == graphs.end() || capture_on(entry->second->origin) != entry->second.get()) {
    return;
  }
  if (stream.second == 0) {
    entry->second->invalidated = true;
    TORCH_CHECK(false, "CUDA error: operation would make the legacy stream depend on a capturing blocking stream");
  }
  captures.emplace(stream, entry->second.get());
}

void forbid_capture(StreamKey stream) {
  Lock lock(mutex());
  if (Graph* graph = capture_on(stream)) {
    graph->invalidated = true;
    TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing");
  }
}

void check_capture_is_valid(const Graph& graph) {
  TORCH_CHECK(!graph.invalidated, "CUDA error: operation failed due to a previous error during capture");
}

extern "C" int64_t simulation_is_capturing() {
  return capture_on(current_stream(current_device())) != nullptr;
}

extern "C" const char* simulation_begin_capture(int64_t id, int64_t pool) {
  return error_of([&] {
    Lock lock(mutex());
    StreamKey stream = current_stream(current_device());
    TORCH_CHECK(!graphs.count(id), "This CUDAGraph instance already owns a captured graph.");
    TORCH_CHECK(stream.second != 0, "CUDA graphs must be captured on a non-default stream.");
    TORCH_CHECK(!capture_on(stream), "CUDA error: the stream is being captured already");
    graphs[id] = std::make_unique<Graph>(Graph{id, stream, pool_with(stream.first, pool)});
    captures[stream] = graphs[id].get();
  });
}

extern "C" const char* simulation_end_capture(int64_t id) {
  return error_of([&] {
    Lock lock(mutex());
    Graph& graph = graph_with(id);
    TORCH_CHECK(current_stream(current_device()) == graph.origin, "Capture must end on the same stream it began on.");
    bool joined = release_streams(graph);
    erase_results(graph);
    check_capture_is_valid(graph);
    graph.invalidated = !joined;
    TORCH_CHECK(joined, "CUDA error: capturing stream has unjoined work");
  });
}

extern "C" const char* simulation_replay(int64_t id) {
  return error_of([&] {
    const Graph& graph = graph_with(id);
    TORCH_CHECK(!graph.invalidated, "This CUDAGraph has no preceding successful capture.");
    StreamKey stream = current_stream(graph.origin.first);
    forbid_capture(stream);
    for (const Launch& launch : graph.launches) {
      check_memory_is_alive(launch);
      enqueue(launch.op.schema().name().c_str(), launch.accesses, stream);
      await_receives(launch.accesses);
      run_again(launch);
    }
    for (const auto& [state, offset] : graph.offsets) {
      state->offset += offset;
    }
  });
}

extern "C" void simulation_destroy_graph(int64_t id) {
  std::unique_ptr<Graph> graph;  // it holds tensors, so it must outlive the lock
  Lock lock(mutex());
  if (auto entry = graphs.extract(id)) {
    graph = std::move(entry.mapped());
    release_streams(*graph);
  }
}

}  // namespace simulation
