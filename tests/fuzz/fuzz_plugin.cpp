// The plugin's life cycle over the ROCm double. An input is an EngineConfig's length in a byte, the
// config, and a graph.
#include "../../plugin/hipdnn_abi.hpp"
#include "exercise.hpp"

namespace blockscale::plugin {

extern "C" {
Status hipdnnEnginePluginCreate(void** session);
Status hipdnnEnginePluginDestroy(void* session);
Status hipdnnEnginePluginGetApplicableEngineIds(void*, const ConstData*, int64_t*, uint32_t,
                                                uint32_t*);
Status hipdnnEnginePluginGetEngineDetails(void*, int64_t, const ConstData*, ConstData*);
Status hipdnnEnginePluginDestroyEngineDetails(void*, ConstData*);
Status hipdnnEnginePluginGetWorkspaceSize(void*, const ConstData*, const ConstData*, size_t*);
Status hipdnnEnginePluginCreateExecutionContext(void*, const ConstData*, const ConstData*, void**);
Status hipdnnEnginePluginDestroyExecutionContext(void*, void*);
Status hipdnnEnginePluginExecuteOpGraph(void*, void*, void*, const DeviceBuffer*, uint32_t);
}

namespace {

bool passes(Status status) {
  fuzz::require(status != Status::kInternalError, "an internal error");
  return status == Status::kSuccess;
}

void execute(void* session, void* context, const graph::Graph::Bytes& bytes) {
  graph::Graph graph;
  fuzz::require(fuzz::passes(graph.from_binary(bytes)) && fuzz::passes(graph.build(Handle::hip())),
                "only the plugin takes the graph");
  const std::optional<Plan> plan = graph.get_plan();
  if (!plan || !fuzz::is_small(graph, *plan)) return;
  fuzz::Buffers buffers(*plan);
  std::vector<DeviceBuffer> list;
  list.reserve(buffers.by_uid.size());
  for (const auto& [uid, pointer] : buffers.by_uid) list.push_back({uid, pointer});
  passes(hipdnnEnginePluginExecuteOpGraph(session, context, buffers.workspace.data(), list.data(),
                                          list.size()));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0 || data[0] >= size) return 0;
  const graph::Graph::Bytes bytes(data + 1 + data[0], data + size);
  const ConstData config{data + 1, data[0]};
  const ConstData graph{bytes.data(), bytes.size()};
  void* session = nullptr;
  void* context = nullptr;
  int64_t id = engine_id("hipblaslt");
  uint32_t count = 0;
  size_t workspace = 0;
  ConstData details{};
  passes(hipdnnEnginePluginCreate(&session));
  passes(hipdnnEnginePluginGetApplicableEngineIds(session, &graph, &id, 1, &count));
  if (passes(hipdnnEnginePluginGetEngineDetails(session, id, &graph, &details)))
    passes(hipdnnEnginePluginDestroyEngineDetails(session, &details));
  const bool has_size =
      passes(hipdnnEnginePluginGetWorkspaceSize(session, &config, &graph, &workspace));
  const bool has_plan =
      passes(hipdnnEnginePluginCreateExecutionContext(session, &config, &graph, &context));
  fuzz::require(
      has_size == has_plan && has_plan == (context != nullptr) && (count == 1 || !has_plan),
      "the calls disagree");
  if (has_plan) {
    execute(session, context, bytes);
    passes(hipdnnEnginePluginDestroyExecutionContext(session, context));
  }
  passes(hipdnnEnginePluginDestroy(session));
  return 0;
}

}  // namespace blockscale::plugin
