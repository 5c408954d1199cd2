#include "pliant/load.h"

#include <gmock/gmock.h>

#include <unistd.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <fstream>
#include <random>
#include <thread>

#include "fixtures.h"

namespace pliant {
namespace {

using at::Tensor;
using testing::HasSubstr;
using testing::ThrowsMessage;

Tensor wave(at::IntArrayRef sizes) {
  return (at::arange(c10::multiply_integers(sizes)) * 0.7).sin().view(sizes);
}

/// tests/support/version1.py has the model's Python.
class Load : public testing::Test {
 protected:
  [[nodiscard]] Tensor attended(const Tensor& tokens, const std::optional<Tensor>& mask) const {
    const Tensor heads = tokens.matmul(linear).unflatten(-1, {2, 4}).transpose(1, 2);
    return at::scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).flatten(2);
  }

  void check_text(int64_t rows, int64_t length) const {
    const Tensor ids = at::arange(rows * length).view({rows, length}).remainder(11);
    const Tensor mask = at::arange(length).le(at::arange(rows).unsqueeze(1));
    const Tensor tokens =
        attended(at::embedding(wave({11, 8}), ids), mask.view({rows, 1, 1, length}));
    const c10::impl::GenericDict result = model("text", ids, mask).toGenericDict();
    EXPECT_TRUE(agree(result.at("sum").toTensor(), (tokens * mask.unsqueeze(-1)).sum(1)));
    EXPECT_TRUE(result.at(0).isNone());
  }

  const std::filesystem::path file = PLIANT_TESTS "/format/version1.pliant";
  const Model model = load(file);
  const Tensor linear = wave({8, 8}) / 3;
};

TEST_F(Load, ServesEverySizeOnAnyThreadAndInAnyMode) {
  std::vector<std::jthread> threads;
  for (const int64_t rows : {0, 1, 9, 40}) {
    threads.emplace_back([this, rows] {
      const c10::InferenceMode mode(rows > 1);
      for (const int64_t length : {1, 5, 70}) check_text(rows, length);
    });
  }
}

TEST_F(Load, TakesKeywordsAndGivesSizesThatDependOnData) {
  const Tensor image = wave({3, 3, 9, 5}).contiguous(at::MemoryFormat::ChannelsLast);
  const Tensor cells =
      at::max_pool2d(at::conv2d(image, wave({2, 3, 3, 3}), {}, 1, 1), 2).flatten(2).mT();
  const Tensor wanted = std::get<0>(cells.index({cells.sum(-1) > 1.5}).sort(0));
  const c10::impl::GenericList result = model.call({"picture", image}, {{"least", 1.5}}).toList();
  EXPECT_TRUE(agree(result.get(0).toTensor(), wanted));
  EXPECT_EQ(result.get(1).toInt(), wanted.size(0));
  EXPECT_EQ(result.get(2).toTupleRef().elements()[0].toDouble(), 0.75);
}

TEST_F(Load, TakesAndGivesJaggedBatches) {
  for (const at::ScalarType type : {at::kLong, at::kInt}) {
    const Jagged batch{wave({9, 8}), at::tensor({0, 4, 4, 9}).to(type)};
    const c10::IValue result = model("rows", batch);
    const Jagged got = to_jagged(result.toTupleRef().elements()[0]);
    EXPECT_TRUE(got.offsets.equal(batch.offsets.to(at::kLong)));
    EXPECT_TRUE(
        agree(got.values.slice(0, 4), attended(batch.values.slice(0, 4).unsqueeze(0), {})[0]));
    EXPECT_TRUE(agree(result.toTupleRef().elements()[1].toTensor(), got.with(batch.values).sum()));
  }
}

TEST_F(Load, WritesToItsArgumentsAndFollowsTheirBranches) {
  for (const auto& [start, sign] : {std::pair(4, "positive"), {-9, "negative"}}) {
    const Tensor x = wave({2, 3});
    const c10::impl::GenericDict batch(c10::StringType::get(), c10::AnyType::get());
    batch.insert("x", x);
    batch.insert("bounds", c10::ivalue::Tuple::create(start, 0));
    const c10::impl::GenericDict result = model("count", batch).toGenericDict();
    EXPECT_EQ(result.at("sign").toStringRef(), sign);
    EXPECT_TRUE(result.at("x").toTensor().is_same(x));
    EXPECT_TRUE(agree(x.select(1, 0), at::arange(start, start + 2, at::kFloat)));
    EXPECT_TRUE(agree(result.at("table").toTensor(), wave({11, 8})));
  }
}

TEST_F(Load, ErrorsNameTheirCause) {
  const Tensor mask = at::ones({2, 2}, at::kBool);
  EXPECT_THAT(
      [&] { model("text", at::ones({2, 2}), mask); },
      ThrowsMessage<GuardError>(HasSubstr("args[0].dtype should be int64, and is float32")));
  EXPECT_THAT([&] { model("text", at::full({2, 2}, 11), mask); },
              ThrowsMessage<GuardError>(HasSubstr("eager would raise")));
  EXPECT_THAT([&] { model("rows", mask); },
              ThrowsMessage<GuardError>(HasSubstr("should be a jagged tensor, and is a Tensor")));
  EXPECT_THAT([] { load(PLIANT_TESTS "/conftest.py"); },
              ThrowsMessage<LoadError>(HasSubstr("conftest.py: it is not a saved model")));
  EXPECT_THROW(load(file.string() + ".absent"), std::filesystem::filesystem_error);
}

class ChangedFile : public Load {
 protected:
  ChangedFile() { whole << std::ifstream(file, std::ios::binary).rdbuf(); }
  ~ChangedFile() override { std::filesystem::remove(scratch); }

  /// With the right checksum.
  void load_from(std::string bytes) const {
    const uint64_t checksum = XXH3_64bits(&bytes[16], bytes.size() - 16);
    std::memcpy(&bytes[8], &checksum, sizeof checksum);
    std::ofstream(scratch, std::ios::binary) << bytes;
    load(scratch);
  }

  std::stringstream whole;
  const std::filesystem::path scratch =
      std::filesystem::temp_directory_path() / c10::str("pliant-load-", getpid());
};

TEST_F(ChangedFile, AnOperatorThatThisProcessLacksIsNamed) {
  std::string bytes = whole.str();
  bytes.replace(bytes.find("aten::sort"), 4, "mine");
  EXPECT_THAT([&] { load_from(bytes); },
              ThrowsMessage<LoadError>(HasSubstr("needs the operator mine::sort")));
}

TEST_F(ChangedFile, LoadsOrIsRefused) {
  const int rounds = std::getenv("PLIANT_TEST_ALL") != nullptr ? 20'000 : 200;
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): so that a failure repeats
  int refused = 0;
  for (int round = 0; round < rounds; ++round) {
    std::string bytes = whole.str();
    bytes[16 + random() % (bytes.size() - 16)] += static_cast<char>(round % 2 == 0 ? 1 : random());
    try {
      load_from(bytes);
    } catch (const LoadError& error) {
      EXPECT_THAT(error.what(), HasSubstr(scratch.string()));
      ++refused;
    }
  }
  EXPECT_GT(refused, rounds / 2);
  EXPECT_LT(refused, rounds);
}

}  // namespace
}  // namespace pliant
