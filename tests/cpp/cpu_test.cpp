// The cpu engine on each instruction set. Buffers end where unreadable memory starts. These tests
// need no Python, so they also run for Arm.
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <random>

#include "engines/cpu/kernels.hpp"
#include "support.hpp"

namespace blockscale::graph {
namespace {

using enum DataType;

class Guarded {
 public:
  explicit Guarded(int64_t bytes) : size_(bytes) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t room = round_up(bytes, page);
    auto* start = static_cast<uint8_t*>(
        mmap(nullptr, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(start + room, page, PROT_NONE);
    data_ = {start + room - bytes, [=](uint8_t*) { munmap(start, room + page); }};
    std::fill_n(data(), bytes, 0xff);
  }

  uint8_t* data() const { return data_.get(); }
  std::vector<uint8_t> bytes() const { return {data(), data() + size_}; }

 private:
  std::shared_ptr<uint8_t> data_;
  int64_t size_;
};

constexpr Format plain(DataType type) { return {"plain", type, NOT_SET, 0, false}; }

constexpr Format named(const char* name) { return find_format(name).value_or(Format()); }

// Rows along K, and their real values.
struct Rows {
  Format format;
  int64_t count;
  int64_t k;
  Guarded codes{count * k * bit_width(format.element) / 8};
  Guarded scales{format.block_size == 0 ? 0 : count * k / format.block_size};

  void set_code(int64_t at, uint32_t code) const {
    store_code(codes.data(), at, bit_width(format.element), code);
  }

  double value(int64_t at) const {
    const TypeInfo info = type_info(format.element);
    const double element = decode(info, load_code(codes.data(), at, info.bits));
    if (format.block_size == 0) return element;
    return element * decode(type_info(format.scale), scales.data()[at / format.block_size]);
  }

  static Rows random(const Format& format, int64_t count, int64_t k) {
    Rows rows{format, count, k};
    std::mt19937 random(count + k);
    const TypeInfo info = type_info(format.element);
    std::normal_distribution<float> normal(0, std::min(info.max / 3, 100.F));
    for (int64_t at = 0; at < count * k; ++at) {
      rows.set_code(at, encode(info, normal(random)));
      if (format.block_size > 0)
        rows.scales.data()[at / format.block_size] =
            (format.has_global_scale ? 40 : 120) + random() % 5;
    }
    return rows;
  }
};

using Pack = std::unordered_map<TensorPtr, void*>;

std::string execute(Graph& graph, const Pack& pack, const char* engine) {
  graph.set_preferred_engine_id_ext(engine_id(engine));
  EXPECT_EQ(graph.build(Handle::cpu()), Error());
  const std::optional<Plan> plan = graph.get_plan();
  if (!plan) return "";
  const Guarded workspace(plan->get_workspace_size());
  EXPECT_EQ(graph.execute(Handle::cpu(), pack, workspace.data()), Error());
  return plan->get_steps().back();
}

// Holds x times the transpose of w to the element bound, and returns the route.
std::string check_product(const Rows& x, const Rows& w) {
  Graph graph = float_graph();
  Pack pack;
  const auto operand = [&](const Rows& rows) {
    const auto matrix = [&](int64_t columns, DataType type, const Guarded& buffer) {
      TensorPtr tensor = input("", {rows.count, columns}, type);
      if (&rows == &w) tensor->set_dim({columns, rows.count}).set_stride({1, columns});
      pack[tensor] = buffer.data();
      return tensor;
    };
    const Format& format = rows.format;
    TensorPtr codes = matrix(rows.k, format.element, rows.codes);
    if (format.block_size == 0) return codes;
    return graph.block_scale_dequantize(
        codes, matrix(rows.k / format.block_size, format.scale, rows.scales),
        BlockScaleDequantizeAttributes().set_block_size(format.block_size));
  };
  const TensorPtr a = operand(x);
  const TensorPtr c = graph.matmul(a, operand(w), MatmulAttributes());
  const Guarded result(4 * x.count * w.count);
  pack[c] = result.data();
  c->set_output(true);
  std::string route = execute(graph, pack, "cpu");

  const auto values_of = [](const Rows& rows) {
    std::vector<double> values(rows.count * rows.k);
    for (int64_t at = 0; at < std::ssize(values); ++at) values[at] = rows.value(at);
    return values;
  };
  const std::array values{values_of(x), values_of(w)};
  for (int64_t at = 0; at < x.count * w.count; ++at) {
    double exact = 0;
    double magnitude = 0;
    for (int64_t k = 0; k < x.k; ++k) {
      const double product = values[0][at / w.count * x.k + k] * values[1][at % w.count * x.k + k];
      exact += product;
      magnitude += std::abs(product);
    }
    const auto found = load_word<float>(result.data() + 4 * at);
    const bool is_right = std::isnan(exact)
                              ? std::isnan(found)
                              : found == exact || std::abs(found - exact) <= 0x1p-17 * magnitude;
    if (is_right) continue;
    ADD_FAILURE() << x.format.name << " " << x.format.element << " x " << w.format.name << ", "
                  << x.count << " x " << w.count << " x " << x.k << ", " << route << ": result "
                  << at << " is " << found << ", not " << exact;
    break;
  }
  return route;
}

class Cpu : public testing::TestWithParam<const cpu::Kernels*> {
 protected:
  void SetUp() override { setenv("BLOCKSCALE_CPU_ISA", std::string(GetParam()->name).c_str(), 1); }
  void TearDown() override { unsetenv("BLOCKSCALE_CPU_ISA"); }

  static bool has_decoders() { return GetParam()->decode != nullptr; }
};

// Each row of the weights has one code, at each place of a block in turn, and zeros around it.
TEST_P(Cpu, DecodesEveryCodeAtEveryPlace) {
  for (const Format& format : kFormats) {
    const int64_t codes = int64_t{1} << bit_width(format.element);
    const Rows w{format, codes * 32, 32};
    for (int64_t at = 0; at < w.count * w.k; ++at) {
      w.set_code(at, at % 32 == at / 32 % 32 ? at / 32 / 32 : 0);
      w.scales.data()[at / format.block_size] =
          format.has_global_scale ? at / 16 * 7 : 82 + at / 32 % 91;
    }
    for (const Format& tokens : {plain(BFLOAT16), plain(FLOAT), named("mxint8")}) {
      const std::string route = check_product(Rows::random(tokens, 1, 32), w);
      EXPECT_EQ(route.contains("in registers"), has_decoders()) << route;
      check_product(Rows::random(tokens, 9, 32), w);
    }
  }
}

TEST_P(Cpu, TakesEveryRemainderOfRowsAndBlocks) {
  const Format fp4 = named("mxfp4");
  for (const Format& tokens : {plain(BFLOAT16), plain(HALF), fp4, named("mxint8")}) {
    for (int64_t m = 1; m <= 35; m += m < 10 ? 1 : 6) {
      const int64_t k = 32 * (m % 5 + (m % 2 == 0 ? 1 : 33));
      const Format& format = tokens.block_size > 0 ? fp4 : kFormats.at(m % kFormats.size());
      const Rows few = Rows::random(tokens, m, k);
      const Rows many = Rows::random(format, 37 + m, k);
      const std::string route = check_product(few, many);
      const cpu::Microkernel& integer = GetParam()->integer;
      EXPECT_EQ(route.ends_with("integers"),
                tokens.block_size > 0 && (integer.multiply != nullptr || m <= integer.stream_rows));
      check_product(many, few);
    }
  }
}

TEST_P(Cpu, AddsLongSumsInParts) {
  for (const char* tokens : {"mxint8", "mxfp8"}) {
    for (const int64_t m : {3, 17}) {
      check_product(Rows::random(named(tokens), m, 33120), Rows::random(named("mxfp4"), 18, 33120));
    }
  }
}

TEST_P(Cpu, NoticesEachScaleThatIsNotTame) {
  for (const char* name : {"mxfp4", "mxfp8_e5m2", "mxint8"}) {
    for (const int byte : {0, 30, 81, 173, 200, 255}) {
      for (const bool has_zeros : {false, true}) {
        for (const int64_t m : {2, 12}) {
          const Rows x = Rows::random(named("mxint8"), m, 96);
          const Rows w = Rows::random(named(name), 13, 96);
          for (const Rows* rows : {&w, &x}) {
            const int64_t last = rows->count * 3 - 1;
            rows->scales.data()[last] = rows == &w ? byte : std::min(254 - byte % 255, 173);
            for (int64_t at = 0; has_zeros && at < 32; ++at) rows->set_code(last * 32 + at, 0);
            check_product(x, w);
          }
        }
      }
    }
  }
}

TEST_P(Cpu, QuantizesAndDequantizesAsTheReferenceDoes) {
  constexpr int64_t kRows = 160;
  constexpr int64_t kColumns = 608;
  const Rows x = Rows::random(plain(FLOAT), kRows, kColumns);
  x.set_code(700, kNanBits);
  for (int64_t at = 0; at < 64; ++at) x.set_code(at, at < 32 ? 0 : at);
  for (const Format& format : kFormats) {
    for (const auto& [axis, transposes] : {std::pair(1, false), {0, false}, {0, true}}) {
      const auto run = [&](const char* engine) {
        Graph graph = float_graph();
        const TensorPtr values = input("x", {kRows, kColumns});
        const auto [y, scale] =
            graph.block_scale_quantize(values, BlockScaleQuantizeAttributes()
                                                   .set_block_size(format.block_size)
                                                   .set_axis(axis)
                                                   .set_transpose(transposes));
        const TensorPtr back = graph.block_scale_dequantize(
            y, scale, BlockScaleDequantizeAttributes().set_block_size(format.block_size));
        y->set_output(true).set_data_type(format.element);
        scale->set_output(true).set_data_type(format.scale);
        back->set_output(true).set_data_type(BFLOAT16).set_stride({kColumns, 1});
        const Rows q{format, kRows, kColumns};
        const Guarded result(2 * kRows * kColumns);
        execute(graph,
                {{values, x.codes.data()},
                 {y, q.codes.data()},
                 {scale, q.scales.data()},
                 {back, result.data()}},
                engine);
        return std::array{q.codes.bytes(), q.scales.bytes(), result.bytes()};
      };
      EXPECT_TRUE(run("cpu") == run("reference")) << format.name << " along " << axis;
    }
  }
}

std::vector<const cpu::Kernels*> instruction_sets() {
  std::vector<const cpu::Kernels*> all;
  for (const cpu::Kernels& kernels : cpu::available_kernels()) all.push_back(&kernels);
  return all;
}

INSTANTIATE_TEST_SUITE_P(Each, Cpu, testing::ValuesIn(instruction_sets()),
                         [](const auto& info) { return std::string(info.param->name); });

#ifdef __aarch64__
TEST(Arm, HasVectorKernels) { EXPECT_EQ(cpu::available_kernels().front().fp32.lanes, 4); }
#endif

}  // namespace
}  // namespace blockscale::graph
