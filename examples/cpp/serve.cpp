// Loads an encoder that examples/save.py has saved, and compares it with eager's answers for
// batches of new sizes. There is no Python in the process.

#include <pliant/load.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <chrono>
#include <fstream>
#include <iostream>

namespace {

/// The file has a pair of values and offsets for a jagged batch.
c10::IValue argument_from(const c10::IValue& stored) {
  if (stored.isTensor()) return stored;
  const auto& parts = stored.toTupleRef().elements();
  return pliant::to_ivalue({parts[0].toTensor(), parts[1].toTensor()});
}

void serve(const char* model_file, const char* answers_file) {
  const auto start = std::chrono::steady_clock::now();
  const pliant::Model encoder = pliant::load(model_file);
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  std::cout << "loaded " << model_file << " in " << took.count() << " s\n";

  std::ifstream file(answers_file, std::ios::binary);
  TORCH_CHECK(file, "cannot open ", answers_file);
  const c10::IValue answers = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
  for (const c10::IValue& answer : answers.toListRef()) {
    const auto& parts = answer.toTupleRef().elements();
    pliant::Keywords batch;
    for (const auto& entry : parts[1].toGenericDict())
      batch.emplace_back(entry.key().toStringRef(), argument_from(entry.value()));

    const at::Tensor got = encoder.call({}, batch).toTensor();

    const at::Tensor& want = parts[2].toTensor();
    TORCH_CHECK(got.sizes() == want.sizes() && got.allclose(want, 1e-4, 1e-4),
                "it differs from eager");
    std::cout << parts[0].toStringRef() << ": within " << got.sub(want).abs().max().item<float>()
              << " of eager\n";
  }
}

}  // namespace

int main(int count, char** arguments) {
  try {
    TORCH_CHECK(count == 3, "usage: serve MODEL ANSWERS");
    serve(arguments[1], arguments[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
