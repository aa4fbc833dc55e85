// blockscale as an engine plugin of hipDNN. The host's pointers are an AMD GPU's, and only the
// hipblaslt engine can use those. It has run under a test host only.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <memory>

#include "blockscale/blockscale.hpp"
#include "engine_generated.h"
#include "hipdnn_abi.hpp"

namespace blockscale::plugin {

struct Session {  // NOLINT(misc-use-internal-linkage): exported functions take it.
  std::atomic<void*> stream = nullptr;

  Handle handle() const { return Handle::for_hip_stream(stream); }
};

namespace {

constexpr const char* kEngineName = "hipblaslt";
constexpr int64_t kEngineId = engine_id(kEngineName);
// Above any graph that Graph reads.
constexpr size_t kMostMessageBytes = size_t{64} << 20;

struct Refusal : std::runtime_error {
  Refusal(Status code, const std::string& message) : std::runtime_error(message), status(code) {}
  Status status;
};

std::atomic<LogCallback> log_callback = nullptr;
std::atomic<Severity> log_level = Severity::kInfo;
thread_local std::array<char, kMostErrorBytes> last_error{};

void log(Severity severity, const char* message) noexcept {
  const LogCallback callback = log_callback;
  if (callback != nullptr && severity >= log_level.load()) callback(severity, message);
}

Status report(Status status, const char* message) noexcept {
  std::strncpy(last_error.data(), message, last_error.size() - 1);
  log(Severity::kError, last_error.data());
  return status;
}

template <class Work>
Status guarded(const Work& work) noexcept {
  try {
    work();
    return Status::kSuccess;
  } catch (const Refusal& refusal) {
    return report(refusal.status, refusal.what());
  } catch (const std::bad_alloc&) {
    return report(Status::kAllocFailed, "out of host memory");
  } catch (const std::exception& error) {
    return report(Status::kInternalError, error.what());
  } catch (...) {
    return report(Status::kInternalError, "an unknown exception");
  }
}

template <class Object>
Object& required(Object* pointer, const char* name) {
  if (pointer == nullptr) throw Refusal(Status::kBadParam, std::string(name) + " is null");
  return *pointer;
}

void check(const Error& error) {
  if (error.is_good()) return;
  throw Refusal(
      error == ErrorCode::HIPDNN_BACKEND_ERROR ? Status::kInternalError : Status::kBadParam,
      error.err_msg);
}

// The copy is aligned, as FlatBuffers needs.
std::vector<uint8_t> bytes_of(const ConstData* data, const char* name) {
  const auto* start = static_cast<const uint8_t*>(required(data, name).pointer);
  required(start, name);
  if (data->size > kMostMessageBytes)
    throw Refusal(Status::kBadParam, std::string(name) + " is past the limit of its size");
  return {start, start + data->size};
}

// Fails only for bytes that are no graph. Otherwise the result says why the engine declines.
Error build(const Session* session, const ConstData* data, graph::Graph& graph) {
  const Handle handle = required(session, "handle").handle();
  const Error error = graph.from_binary(handle, bytes_of(data, "op_graph"));
  if (error == ErrorCode::UNSUPPORTED_GRAPH_FORMAT) check(error);
  BLOCKSCALE_CHECK_ERROR(error);
  BLOCKSCALE_CHECK_ERROR(graph.create_execution_plan_ext(kEngineId));
  return graph.build_plans();
}

graph::Graph built(const Session* session, int64_t id, const ConstData* data) {
  if (id != kEngineId)
    throw Refusal(Status::kBadParam, "this plugin has no engine with id " + std::to_string(id));
  graph::Graph graph;
  check(build(session, data, graph));
  return graph;
}

int64_t configured_engine(const ConstData* data) {
  const std::vector<uint8_t> bytes = bytes_of(data, "engine_config");
  flatbuffers::Verifier verifier(bytes.data(), bytes.size());
  if (!wire::VerifyEngineBuffer(verifier))
    throw Refusal(Status::kBadParam, "engine_config is not a whole EngineConfig");
  const wire::Engine& config = *wire::GetEngine(bytes.data());
  if (config.knobs() != nullptr && config.knobs()->size() > 0) {
    throw Refusal(
        Status::kInvalidValue,
        "the engine has no knob '" + flatbuffers::GetString(config.knobs()->Get(0)->name()) + "'");
  }
  return config.engine_id();
}

size_t workspace_of(const graph::Graph& graph) {
  int64_t bytes = 0;
  check(graph.get_workspace_size(bytes));
  return bytes;
}

// Never changed, so that every caller can be given the same bytes.
const flatbuffers::DetachedBuffer& engine_details() {
  static const flatbuffers::DetachedBuffer details = [] {
    flatbuffers::FlatBufferBuilder out;
    const std::vector<flatbuffers::Offset<wire::Knob>> no_knobs;
    out.Finish(wire::CreateEngineDirect(out, kEngineId, &no_knobs));
    return out.Release();
  }();
  return details;
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage): these are what the plugin exports.
#pragma GCC visibility push(default)
extern "C" {

Status hipdnnPluginGetName(const char** name) {
  return guarded([&] { required(name, "name") = "blockscale"; });
}

Status hipdnnPluginGetVersion(const char** text) {
  return guarded([&] {
    static const std::string own = version();
    required(text, "version") = own.c_str();
  });
}

// hipDNN then sends no graph with run-time shapes, run-time scalars or ragged tensors.
Status hipdnnPluginGetApiVersion(const char** text) {
  return guarded([&] { required(text, "version") = "1.0.0"; });
}

Status hipdnnPluginGetType(int* type) {
  return guarded([&] { required(type, "type") = kEnginePluginType; });
}

void hipdnnPluginGetLastErrorString(const char** text) {
  if (text != nullptr) *text = last_error.data();
}

Status hipdnnPluginSetLoggingCallback(LogCallback callback) {
  log_callback = callback;
  return Status::kSuccess;
}

Status hipdnnPluginSetLogLevel(Severity level) {
  log_level = level;
  return Status::kSuccess;
}

Status hipdnnEnginePluginGetAllEngineIds(int64_t* ids, uint32_t room, uint32_t* count) {
  return guarded([&] {
    required(count, "num_engines") = 1;
    if (room > 0) required(ids, "engine_ids") = kEngineId;
  });
}

Status hipdnnEnginePluginGetEngineName(int64_t id, const char** name) {
  if (name != nullptr && id != kEngineId) return Status::kNotApplicable;
  return guarded([&] { required(name, "name") = kEngineName; });
}

Status hipdnnEnginePluginCreate(Session** session) {
  return guarded([&] {
    Session*& created = required(session, "handle");
    created = new Session();
  });
}

Status hipdnnEnginePluginDestroy(Session* session) {
  return guarded([&] { delete &required(session, "handle"); });
}

Status hipdnnEnginePluginSetStream(Session* session, void* stream) {
  return guarded([&] { required(session, "handle").stream = stream; });
}

Status hipdnnEnginePluginGetApplicableEngineIds(Session* session, const ConstData* data,
                                                int64_t* ids, uint32_t room, uint32_t* count) {
  return guarded([&] {
    required(count, "num_engines") = 0;
    if (room > 0) required(ids, "engine_ids");
    graph::Graph graph;
    if (const Error error = build(session, data, graph); error.is_bad()) {
      log(Severity::kInfo, ("blockscale declines the graph: " + error.err_msg).c_str());
      return;
    }
    *count = 1;
    if (room > 0) *ids = kEngineId;
  });
}

Status hipdnnEnginePluginGetEngineDetails(Session* session, int64_t id, const ConstData* data,
                                          ConstData* details) {
  return guarded([&] {
    required(details, "engine_details") = {};
    built(session, id, data);
    *details = {engine_details().data(), engine_details().size()};
  });
}

Status hipdnnEnginePluginDestroyEngineDetails(Session* session, ConstData* details) {
  return guarded([&] {
    required(session, "handle");
    if (required(details, "engine_details").pointer != engine_details().data())
      throw Refusal(Status::kBadParam, "engine_details did not come from this plugin");
    *details = {};
  });
}

Status hipdnnEnginePluginGetWorkspaceSize(Session* session, const ConstData* config,
                                          const ConstData* data, size_t* bytes) {
  return guarded([&] {
    size_t& size = required(bytes, "workspace_size");
    size = workspace_of(built(session, configured_engine(config), data));
  });
}

Status hipdnnEnginePluginCreateExecutionContext(Session* session, const ConstData* config,
                                                const ConstData* data, graph::Graph** context) {
  return guarded([&] {
    required(context, "execution_context") = nullptr;
    *context = new graph::Graph(built(session, configured_engine(config), data));
  });
}

Status hipdnnEnginePluginDestroyExecutionContext(Session* session, graph::Graph* context) {
  return guarded([&] {
    required(session, "handle");
    delete &required(context, "execution_context");
  });
}

Status hipdnnEnginePluginGetWorkspaceSizeFromExecutionContext(Session* session,
                                                              graph::Graph* context,
                                                              size_t* bytes) {
  return guarded([&] {
    required(session, "handle");
    required(bytes, "workspace_size") = workspace_of(required(context, "execution_context"));
  });
}

Status hipdnnEnginePluginExecuteOpGraph(Session* session, graph::Graph* context, void* workspace,
                                        const DeviceBuffer* buffers, uint32_t count) {
  return guarded([&] {
    const Handle handle = required(session, "handle").handle();
    std::unordered_map<int64_t, void*> by_uid;
    for (const auto& [uid, pointer] : std::span(&required(buffers, "device_buffers"), count)) {
      if (!by_uid.emplace(uid, pointer).second)
        throw Refusal(Status::kBadParam, "uid " + std::to_string(uid) + " has two buffers");
    }
    check(required(context, "execution_context").execute(handle, by_uid, workspace));
  });
}
}
#pragma GCC visibility pop
// NOLINTEND(misc-use-internal-linkage)

}  // namespace blockscale::plugin
