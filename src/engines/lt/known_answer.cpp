#include "engines/lt/known_answer.hpp"

#include <cmath>
#include <random>

#include "base/failure.hpp"
#include "engines/gpu_runtime.hpp"
#include "engines/lt/native_route.hpp"
#include "engines/lt/rules.hpp"
#include "engines/reference/reference_engine.hpp"

namespace blockscale::lt {
namespace {

using Bytes = std::vector<uint8_t>;

// A problem with another's types and layouts, and its buffers on the host.
class Probe {
 public:
  Probe(const MatmulProblem& like, int64_t m, int64_t n, int64_t k) : p_{{2, {m, n}}, k} {
    for (const auto& [own, theirs, rows] : {std::tuple(&p_.a, &like.a, m), {&p_.b, &like.b, n}}) {
      own->data = add_buffer(theirs->data, rows, k);
      own->scale = add_buffer(theirs->scale, rows, k / kNativeBlock);
      own->scale.block[1] = kNativeBlock;
    }
    p_.c = add_buffer(like.c, m, n);
  }

  // element(row, k) is a value, and scale(row, block) a byte.
  template <class Element, class Scale>
  void fill(bool is_a, const Element& element, const Scale& scale) {
    const Operand& operand = is_a ? p_.a : p_.b;
    for (int64_t row = 0; row < (is_a ? p_.m() : p_.n()); ++row) {
      for (int64_t k = 0; k < p_.k; ++k) {
        store(operand.data, row, k, encode(type_info(operand.data.type), element(row, k)));
        if (k % kNativeBlock == 0)
          store(operand.scale, row, k / kNativeBlock, scale(row, k / kNativeBlock));
      }
    }
  }

  // Describes the first result that is further from the reference's than this share of it.
  std::string compare(const Library& library, const Device& device, double share) {
    const std::vector<float> found = results_on(library, device);
    std::vector<void*> pointers(buffers_.size());
    std::ranges::transform(buffers_, pointers.begin(), [](Bytes& each) { return each.data(); });
    std::get<Step>(reference::plan(p_)).run({pointers.data()});
    const std::vector<float> wanted = results();
    for (size_t at = 0; at < wanted.size(); ++at) {
      const bool agrees = std::isnan(wanted[at])
                              ? std::isnan(found[at])
                              : std::abs(found[at] - wanted[at]) <= share * std::abs(wanted[at]);
      if (!agrees) {
        return concat("result (", at / p_.n(), ", ", at % p_.n(), ") is ", found[at], " and not ",
                      wanted[at]);
      }
    }
    return "";
  }

 private:
  View add_buffer(const View& like, int64_t rows, int64_t columns) {
    View view{.slot = static_cast<int>(buffers_.size()), .type = like.type};
    view.stride = like.stride[1] == 1 ? PerAxis{columns, 1} : PerAxis{1, rows};
    buffers_.emplace_back(rows * columns * bit_width(like.type) / 8, 0x7b);
    return view;
  }

  void store(const View& view, int64_t row, int64_t column, uint32_t code) {
    store_code(buffers_[view.slot].data(), row * view.stride[0] + column * view.stride[1],
               bit_width(view.type), code);
  }

  std::vector<float> results() {
    const Line all{buffers_.back().data(), p_.c.type, 0, 0, {1}};
    std::vector<float> values(p_.shape.volume());
    for (int64_t at = 0; at < p_.shape.volume(); ++at) values[at] = all.load(at);
    return values;
  }

  std::vector<float> results_on(const Library& library, const Device& device) {
    using Owned = std::unique_ptr<void, void (*)(void*)>;
    const GpuRuntime& runtime = runtime_of(device.kind);
    const Step step = plan_native(library, p_, device.index);
    RegionPlanner planner;
    planner.reserve(step.scratch_bytes);
    std::vector<int64_t> offsets;
    offsets.reserve(buffers_.size());
    for (const Bytes& buffer : buffers_) offsets.push_back(planner.reserve(std::ssize(buffer)));
    // A kernel that reads scales in a padded layout stays within this.
    planner.reserve(int64_t{1} << 20);
    const Owned memory(runtime.allocate(planner.size()), runtime.release);
    auto* start = static_cast<uint8_t*>(memory.get());
    void* stream = stream_of(device);
    std::vector<void*> pointers;
    for (size_t at = 0; at < buffers_.size(); ++at) {
      pointers.push_back(start + offsets[at]);
      runtime.copy(pointers[at], buffers_[at].data(), buffers_[at].size(), stream);
    }
    step.run({pointers.data(), start, stream});
    runtime.copy(buffers_.back().data(), pointers.back(), buffers_.back().size(), stream);
    return results();
  }

  // The caller holds the verdicts' lock.
  static void* stream_of(const Device& device) {
    static std::map<std::pair<DeviceKind, int>, void*> streams;
    void*& stream = streams[{device.kind, device.index}];
    if (stream == nullptr) stream = runtime_of(device.kind).create_stream();
    return stream;
  }

  MatmulProblem p_;
  std::vector<Bytes> buffers_;
};

// Every sum is exact in FP32. The extents differ and pass the tiles of the known layouts, one block
// has the two extreme scales, and one row and one column have the NaN scale.
std::string check_layouts(const Library& library, const MatmulProblem& like, const Device& device) {
  Probe probe(like, 144, 160, 256);
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): each process asks alike.
  const auto element = [&](int64_t, int64_t) { return static_cast<float>(random() % 5) - 2; };
  for (const bool is_a : {true, false}) {
    probe.fill(is_a, element, [&](int64_t row, int64_t block) -> uint32_t {
      if (row == 77 && block == 2) return 255;
      return (block != 7 ? 126 : (is_a ? 0 : 251)) + random() % 4;
    });
  }
  const std::string difference = probe.compare(library, device, 0);
  return difference.empty() ? "" : "its answer to a known problem is wrong: " + difference;
}

// Positive products, in sums long enough to show bits that are dropped. In some rows one block
// outweighs the others.
std::string check_precision(const Library& library, const MatmulProblem& like, const Device& device,
                            int64_t k) {
  Probe probe(like, 16, 16, k);
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  std::uniform_real_distribution<float> size(0.5, 6);
  for (const bool is_a : {true, false}) {
    probe.fill(
        is_a, [&](int64_t, int64_t) { return size(random); },
        [&](int64_t row, int64_t block) -> uint32_t {
          return 121 + random() % 3 + (is_a && row % 2 == 1 && block == 0 ? 9 : 0);
        });
  }
  const int bits = type_info(like.c.type).mantissa_bits;
  const std::string difference =
      probe.compare(library, device, std::max(std::ldexp(1, -bits), 2e-5));
  return difference.empty() ? "" : "its sums keep too few bits for this result: " + difference;
}

}  // namespace

std::string why_untrusted(const Library& library, const MatmulProblem& problem,
                          const Device& device) {
  const int64_t depth = problem.allows_fp8_sums ? 0 : (problem.k <= 2048 ? 2048 : 16384);
  std::string kind = concat(to_string(device), " to ", depth, " ");
  for (const View* view :
       {&problem.a.data, &problem.a.scale, &problem.b.data, &problem.b.scale, &problem.c})
    kind += concat(view->type, view->stride[1] == 1 ? " by rows " : " by columns ");

  static std::mutex mutex;
  static auto* const verdicts = new std::map<std::string, std::string>();
  const std::scoped_lock lock(mutex);
  if (const auto found = verdicts->find(kind); found != verdicts->end()) return found->second;
  const OutsideCapture outside(device.kind);
  std::string verdict = check_layouts(library, problem, device);
  if (verdict.empty() && depth > 0) verdict = check_precision(library, problem, device, depth);
  return (*verdicts)[kind] = verdict;
}

}  // namespace blockscale::lt
