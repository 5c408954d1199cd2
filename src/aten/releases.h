// What differs between the releases of torch that pliant builds for.
#pragma once

#include <torch/version.h>

#include "aten/torch.h"

#if __has_include(<ATen/NodeCreationHooks.h>)
#include <ATen/NodeCreationHooks.h>
#endif

namespace pliant::aten {

/// For what the headers do not tell. The older way is right on the releases in between too.
inline constexpr bool kBefore214 = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14;

/// Whether the copy that a leaf takes of a broadcast gradient sums up a partial DTensor.
inline constexpr bool kCopiesReducePartials = kBefore214;

inline bool has_node_creation_hooks() {
#if __has_include(<ATen/NodeCreationHooks.h>)
  return !at::impl::NodeCreationHooks::empty();
#else
  return false;
#endif
}

/// Torch 2.11 holds an autograd node by a `shared_ptr`, and 2.14 by an `intrusive_ptr`.
inline constexpr bool kNodesAreIntrusive =
    std::is_base_of_v<c10::intrusive_ptr_target, torch::autograd::Node>;

template <class T = torch::autograd::Node>
using NodePtr = std::conditional_t<kNodesAreIntrusive, c10::intrusive_ptr<T>, std::shared_ptr<T>>;

using WeakNodePtr =
    std::conditional_t<kNodesAreIntrusive, c10::weak_intrusive_ptr<torch::autograd::Node>,
                       std::weak_ptr<torch::autograd::Node>>;

template <class T, class... Args>
NodePtr<T> make_node(Args&&... args) {
  if constexpr (kNodesAreIntrusive) {
    return c10::make_intrusive<T>(std::forward<Args>(args)...);
  } else {
    // Torch's deleter frees a long chain of nodes without recursion.
    return NodePtr<T>(new T(std::forward<Args>(args)...), [](T* node) { deleteNode(node); });
  }
}

template <class T>
NodePtr<T> static_node_cast(const NodePtr<>& node) {
  if constexpr (kNodesAreIntrusive) {
    return c10::static_intrusive_pointer_cast<T>(node);
  } else {
    return std::static_pointer_cast<T>(node);
  }
}

/// The node of a Python `autograd.Function` always has one.
bool has_python_object(const auto& node) {
  if constexpr (kNodesAreIntrusive) {
    return node.pyobj_slot()->load_pyobj() != nullptr;
  } else {
    // That node holds its object in a field of its own, and torch does not export its class.
    return node.pyobj() != nullptr ||
           std::string_view(typeid(node).name()) == "N5torch8autograd6PyNodeE";
  }
}

/// The methods of `c10d::ProcessGroup` that had other names in torch 2.11.
template <class Group>
struct GroupMethods {
  static constexpr auto kAllGather = &Group::_allgather_base;
  static constexpr auto kReduceScatterCoalesced = &Group::reduce_scatter_tensor_coalesced;
  static constexpr auto kAllToAll = &Group::alltoall_base;
};

template <class Group>
  requires requires { &Group::all_gather_single; }
struct GroupMethods<Group> {
  static constexpr auto kAllGather = &Group::all_gather_single;
  static constexpr auto kReduceScatterCoalesced = &Group::reduce_scatter_single_coalesced;
  static constexpr auto kAllToAll = &Group::all_to_all_single;
};

bool has_backend_for(auto& group, c10::DeviceType type) {
  if constexpr (requires { group.hasBackendForDeviceType(type); }) {
    return group.hasBackendForDeviceType(type);
  } else {
    return std::ranges::count(group.getDeviceTypes(), type, &c10::Device::type) > 0;
  }
}

}  // namespace pliant::aten
