#include "backend/backend.h"

namespace pliant::backend {
namespace {

std::vector<const Backend*>& backends() {
  static auto* const list = new std::vector<const Backend*>;  // other threads may outlive exit
  return *list;
}

}  // namespace

void Backend::add(const Backend& backend) { backends().push_back(&backend); }

std::span<const Backend* const> Backend::all() { return backends(); }

const Backend* Backend::find(c10::Device device) {
  const auto it = std::ranges::find(all(), device.is_cpu() ? c10::kCPU : device, &Backend::device);
  return it != all().end() ? *it : nullptr;
}

const Backend& Backend::of(c10::Device device) {
  const Backend* backend = find(device);
  TORCH_CHECK(backend != nullptr, "pliant has no back end for ", device);
  return *backend;
}

}  // namespace pliant::backend
