#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "format/exercise.h"
#include "ir/printer.h"

namespace pliant::format {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Format : public testing::Test {
 protected:
  ~Format() override { fs::remove(scratch); }

  void expect_refusal(const std::string& bytes, const std::string& why) const {
    std::ofstream(scratch, std::ios::binary) << bytes;
    EXPECT_THAT([&] { read_file(scratch); },
                ThrowsMessage<Invalid>(AllOf(HasSubstr(scratch.string()), HasSubstr(why))));
  }

  void expect_invalid(const std::string& why) const {
    EXPECT_THAT([&] { decode(encode(model), 1 << 20); }, ThrowsMessage<Invalid>(HasSubstr(why)));
  }

  static std::string contents() {
    std::stringstream all;
    all << std::ifstream(kVersion1File, std::ios::binary).rdbuf();
    return all.str();
  }

  const fs::path scratch = fs::temp_directory_path() / ("pliant-" + std::to_string(getpid()));
  Model model = read_file(kVersion1File).model;
};

TEST_F(Format, AModelComesBackAsItWas) {
  const ir::Bytes program = encode(model);
  const Model again = decode(program, 1 << 20);
  EXPECT_EQ(encode(again), program);
  EXPECT_EQ(describe({1, 0, again}), describe({1, 0, model}));
  for (size_t i = 0; i < model.traces.size(); ++i)
    EXPECT_EQ(to_string(again.traces[i].graph), to_string(model.traces[i].graph));
  EXPECT_TRUE(exercise(program));
}

TEST_F(Format, TheFileOfVersion1HasEveryOp) {
  std::set<size_t> ops;
  for (const Trace& trace : model.traces) {
    for (const ir::Node& node : trace.graph.nodes) ops.insert(node.op.index());
  }
  EXPECT_EQ(ops.size(), static_cast<size_t>(wire::Op::Bind));
}

TEST_F(Format, EveryCutAndEveryFlippedByteIsFound) {
  const std::string whole = contents();
  expect_refusal("", "empty");
  expect_refusal("PK\x03\x04 and so on, for as long as a header is", "not a saved model");
  expect_refusal(whole + '\0', "damaged");
  for (size_t at = 1; at < whole.size(); at += at < 64 ? 1 : 211) {
    expect_refusal(whole.substr(0, at), "cut short");
    std::string flipped = whole;
    flipped[at] ^= 4;
    expect_refusal(flipped, "cannot load");
  }
}

TEST_F(Format, ANewerFileSaysSo) {
  std::string newer = contents();
  newer[16] = kVersion + 1;
  expect_refusal(newer, "format version 2");
}

TEST_F(Format, AWeightStaysInsideItsStorage) {
  ++model.weights[0].offset;
  expect_invalid("outside its storage");
  model.weights[0].strides[0] = INT64_MAX;
  expect_invalid("does not fit 64 bits");
  model.storages[0].bytes = UINT64_MAX;
  expect_invalid("out of place");
}

TEST_F(Format, AnInputNeedsItsGuard) {
  model.traces[0].guards.clear();
  expect_invalid("no guard");
}

TEST_F(Format, AttentionHasTheRanksThatPassesExpect) {
  ir::Graph& graph = model.traces[0].graph;
  const auto attends = [](const ir::Node& node) {
    return node.is<ir::Library>() && callee_of(node)->groups_heads;
  };
  std::ranges::find_if(graph.nodes, attends)->operands[1] = graph.inputs()[0];
  expect_invalid("pliant::_attention: wrong ranks");
}

TEST_F(Format, AResultHasABoundedDepth) {
  std::vector<Part>& parts = model.traces[0].parts;
  while (parts.size() < 2 * kMaxNesting)
    parts.push_back({.kind = PartKind::List, .operands = {parts.size() - 1, parts.size() - 1}});
  expect_invalid("too deep");
  parts.resize(kMaxNesting / 2);
  model.traces[0].result = parts.size() - 1;
  EXPECT_LT(describe({1, 0, decode(encode(model), 1 << 20)}).size(), 20'000);
}

TEST(FormatBytes, AListThatIsSharedCannotStandForGigabytes) {
  flatbuffers::FlatBufferBuilder b;
  const auto literal =
      wire::CreateLiteral(b, wire::LiteralKind::Text, 0, b.CreateString(std::string(1 << 20, 'x')));
  b.Finish(wire::CreateModel(b, 0, 0, 0, b.CreateVector(std::vector(10'000, literal))));
  const auto bytes = std::as_bytes(std::span(b.GetBufferPointer(), b.GetSize()));
  EXPECT_THAT([&] { decode(ir::Bytes(bytes.begin(), bytes.end()), 0); },
              ThrowsMessage<Invalid>(HasSubstr("more than its size allows")));
}

// `make fuzz` goes on from here, guided by coverage.
TEST_F(Format, ChangedProgramsAreRefusedOrCompiled) {
  const int rounds = std::getenv("PLIANT_TEST_ALL") != nullptr ? 20'000 : 400;
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): so that a failure repeats
  int accepted = 0;
  for (const Trace& trace : std::vector(model.traces)) {
    model.traces = {trace};
    const ir::Bytes program = encode(model);
    for (int round = 0; round < rounds; ++round) {
      ir::Bytes changed = program;
      for (unsigned count = 1 + random() % 3; count > 0; --count) {
        std::byte& byte = changed[random() % changed.size()];
        const unsigned nearby = static_cast<unsigned>(byte) + random() % 5 - 2;
        byte = static_cast<std::byte>(random() % 2 == 0 ? nearby : random());
      }
      accepted += exercise(changed) ? 1 : 0;
    }
  }
  EXPECT_GT(accepted, rounds / 10);
  EXPECT_LT(accepted, 4 * rounds);
}

}  // namespace
}  // namespace pliant::format
