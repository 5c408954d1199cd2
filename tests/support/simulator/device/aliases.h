// The device computes with the CPU's kernels, on CPU tensors that lie over its memory's backdoor.
#pragma once

#include "support/simulator/device/device.h"

namespace pliant::simulator {

/// Nothing sees the ops that a kernel calls: not autograd, autocast, a mode or pliant's capture.
class InKernel {
  c10::impl::ForceDispatchKeyGuard guard_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
};

/// The tensors of one call, paired with their aliases. What shares a storage on one side does so on
/// the other.
class Aliases {
 public:
  /// New results go to this device.
  explicit Aliases(c10::Device device) : device_(device) {}

  /// What is not on a sim device stays as it is.
  at::Tensor on_host(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (const auto& [device, host] : tensors_)
      if (device.is_same(tensor)) return host;
    const bool is_foreign = !tensor.is_privateuseone();
    return tensors_
        .emplace_back(tensor, is_foreign ? tensor : over(on_host(tensor.storage()), tensor))
        .second;
  }

  c10::Storage on_host(const c10::Storage& storage) {
    for (const auto& [device, host] : storages_)
      if (device.is_alias_of(storage)) return host;
    const c10::Storage host(c10::Storage::use_byte_size_t(), storage.nbytes(),
                            {backdoor_of(storage), at::kCPU}, c10::GetAllocator(at::kCPU),
                            storage.resizable());
    return storages_.emplace_back(storage, host).second;
  }

  /// The original of an alias, or else a copy with the same strides.
  at::Tensor on_device(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (const auto& [device, host] : tensors_)
      if (host.is_same(tensor)) return device;
    TORCH_CHECK_NOT_IMPLEMENTED(
        tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(),
        "the sim device has only plain, dense tensors");
    return over(on_device(tensor.storage()), tensor);
  }

  /// Does to a tensor whatever a kernel did to the size and storage of its alias.
  void update(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_privateuseone()) return;
    const at::Tensor host = on_host(tensor);
    const c10::Storage storage = on_device(host.storage());
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (!storage.is_alias_of(tensor.storage())) impl.set_storage_keep_dtype(storage);
    if (host.sizes() != tensor.sizes() || host.strides() != tensor.strides() ||
        host.storage_offset() != tensor.storage_offset())
      impl.set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    if (host.is_conj() != tensor.is_conj()) impl._set_conj(host.is_conj());
  }

 private:
  static at::Tensor over(c10::Storage storage, const at::Tensor& like) {
    const c10::DispatchKeySet keys(storage.device_type() == kSim ? c10::DispatchKey::PrivateUse1
                                                                 : c10::DispatchKey::CPU);
    auto impl = c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, like.dtype());
    impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    impl->_set_conj(like.is_conj());
    impl->_set_neg(like.is_neg());
    return at::Tensor(std::move(impl));
  }

  static c10::Storage copy_to(c10::Device device, const c10::Storage& host) {
    c10::Storage copy = new_storage(device, host.nbytes());
    std::copy_n(static_cast<const std::byte*>(host.data()), host.nbytes(), backdoor_of(copy));
    return copy;
  }

  c10::Storage on_device(const c10::Storage& storage) {
    for (const auto& [device, host] : storages_) {
      if (!host.is_alias_of(storage)) continue;
      if (host.nbytes() != device.nbytes()) {  // it has grown, into the host's own memory
        const c10::Storage grown = copy_to(device.device(), host);
        device.set_data_ptr_noswap(std::move(grown.mutable_data_ptr()));
        device.set_nbytes(host.nbytes());
      }
      return device;
    }
    return storages_.emplace_back(copy_to(device_, storage), storage).first;
  }

  c10::Device device_;
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 4> tensors_;
  c10::SmallVector<std::pair<c10::Storage, c10::Storage>, 4> storages_;
};

}  // namespace pliant::simulator
