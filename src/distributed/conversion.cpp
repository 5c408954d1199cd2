#include "distributed/conversion.h"

#include "capture/autograd/autograd.h"
#include "capture/autograd/derivative.h"

namespace pliant::distributed {

using capture::differentiate;
using capture::Recorder;
using capture::Refusal;
using capture::Traced;

at::Tensor convert(Recorder& recorder, const at::Tensor& x, const Conversion& conversion) {
  if (Traced::of(x) == nullptr)
    throw Refusal("it uses a tensor that came by a route that cannot be followed");
  return recorder.autograd().taping.record(
      x, conversion.on_tape, recorder.facts().in_backward(), [&] {
        at::Tensor result = conversion.forward(x);
        if (!result.is_floating_point()) return result;
        differentiate({x}, {result}, {},
                      [backward = conversion.backward](const Tensors& gradients, auto&&, auto&&) {
                        if (at::GradMode::is_enabled())
                          throw Refusal("it takes a second derivative through a DTensor");
                        return Tensors{backward(gradients[0])};
                      });
        return result;
      });
}

}  // namespace pliant::distributed
