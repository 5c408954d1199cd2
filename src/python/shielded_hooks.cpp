#include "python/shielded_hooks.h"

namespace pliant::python {
namespace {

/// A node may save a tensor that its formula does not read, and the plan has then not kept it.
at::Tensor with_data(const at::Tensor& saved) {
  const bool is_hollow =
      saved.has_storage() && saved.numel() > 0 &&
      saved.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks() == nullptr &&
      !saved.key_set().has(c10::DispatchKey::Python);
  return is_hollow ? at::zeros(saved.sizes(), saved.options()) : saved;
}

}  // namespace

ShieldedHooks::ShieldedHooks() {
  auto [pack, unpack] = at::SavedTensorDefaultHooks::get_hooks().value();
  py::cpp_function shield([own = borrow(pack.ptr(getPyInterpreter())),
                           state = at::ThreadLocalState()](const at::Tensor& saved) {
    const at::ThreadLocalStateGuard guard(state);
    const at::NoGradGuard no_grad;
    return own(with_data(saved));
  });
  at::SavedTensorDefaultHooks::push_hooks({shield.release().ptr(), getPyInterpreter()},
                                          std::move(unpack));
}

}  // namespace pliant::python
