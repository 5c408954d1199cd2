#pragma once

#include "format/reader.h"

namespace pliant::format {

/// Decodes a graph, and keeps its expressions for the rest of the trace to refer to.
class GraphReader {
 public:
  /// The graph passes ir::verify.
  GraphReader(Reader& reader, const wire::Graph& stored);

  [[nodiscard]] ir::Expr expr(uint32_t index) const { return at(exprs_, index); }
  [[nodiscard]] ir::Expr integer(uint32_t index) const;
  ir::Sizes integers(const flatbuffers::Vector<uint32_t>* indices);
  ir::Affine affine(const wire::Affine& stored);

  ir::Graph graph;

 private:
  void declare(const wire::Symbol& stored);
  ir::Expr term(const wire::Term& stored);
  ir::IndexMap index_map(const wire::IndexMap& stored);
  ir::Value value(const wire::Value& stored);
  ir::Argument argument(const wire::Argument& stored);
  ir::Library library(const wire::Operator& stored);
  ir::Op op(const wire::Node& stored);
  /// Counts the terms that normal forms have added since the last call.
  void pay_for_terms();

  Reader& r_;
  std::vector<ir::Expr> exprs_;
  std::vector<std::shared_ptr<const ir::Bytes>> constants_;
  size_t terms_paid_for_ = 0;
};

}  // namespace pliant::format
