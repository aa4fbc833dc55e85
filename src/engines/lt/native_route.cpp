#include "engines/lt/native_route.hpp"

#include "engines/lt/gemm.hpp"
#include "engines/lt/rules.hpp"

namespace blockscale::lt {
namespace {

bool runs_along_k(const Operand& operand) { return operand.data.stride[1] == 1; }

GemmMatrix matrix_of(const Operand& operand) {
  return {operand.data.type, runs_along_k(operand),
          operand.data.stride[runs_along_k(operand) ? 0 : 1]};
}

class Scales {
 public:
  Scales(const Library& library, const Operand& operand, int64_t rows, int64_t k, int device,
         RegionPlanner& scratch)
      : copy_(library.plan_scales({rows, k / kNativeBlock, operand.scale.stride[0],
                                   operand.scale.stride[1], runs_along_k(operand)},
                                  device)),
        offset_(scratch.reserve(copy_.bytes)) {}

  // Enqueues their copy, if they need one, and returns what the vendor should read.
  const uint8_t* prepare(const View& scales, const Call& call) const {
    if (copy_.bytes == 0) return scales.base;
    copy_.run(scales.base, call.scratch + offset_, call.stream);
    return call.scratch + offset_;
  }

 private:
  ScaleCopy copy_;
  int64_t offset_;
};

class Route {
 public:
  Route(const Library& library, const MatmulProblem& p, int device)
      : problem_(p),
        gemm_(library,
              {1, p.m(), p.n(), p.k, matrix_of(p.a), matrix_of(p.b), {p.c.type, true, p.n()}, true},
              device),
        a_scales_(library, p.a, p.m(), p.k, device, scratch_),
        b_scales_(library, p.b, p.n(), p.k, device, scratch_),
        gemm_offset_(scratch_.reserve(gemm_.workspace_bytes())) {}

  int64_t scratch_bytes() const { return scratch_.size(); }

  void run(const Call& call) const {
    const MatmulProblem p = bind_buffers(problem_, call.buffers);
    gemm_.run({p.a.data.base, p.b.data.base, p.c.base, false, call.scratch + gemm_offset_,
               call.stream, a_scales_.prepare(p.a.scale, call),
               b_scales_.prepare(p.b.scale, call)});
  }

 private:
  MatmulProblem problem_;
  RegionPlanner scratch_;
  Gemm gemm_;
  Scales a_scales_;
  Scales b_scales_;
  int64_t gemm_offset_;
};

}  // namespace

Step plan_native(const Library& library, const MatmulProblem& problem, int device) {
  const auto route = std::make_shared<const Route>(library, problem, device);
  return {"native MX, " + library.name(), route->scratch_bytes(),
          [route](const Call& call) { route->run(call); }};
}

}  // namespace blockscale::lt
