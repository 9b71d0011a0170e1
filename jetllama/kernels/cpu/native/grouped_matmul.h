// The grouped matmul of a mixture of experts: each row is multiplied by its own expert's weight.
//
// The experts' weights lie end to end, each in whole panels. Each expert that has rows becomes a
// Product, and the threads share all their items in one loop. Other experts are never read.
#pragma once

#include "matmul.h"

namespace jetllama {

// A row whose expert is not from 0 to `count` - 1 gives zeros.
inline void grouped_matmul(const Matmul& m, const int32_t* experts, int64_t count) {
  using namespace matmul_detail;
  std::vector<std::vector<int32_t>> rows_of(count);
  for (int32_t row = 0; row < m.rows; ++row) {
    if (experts[row] >= 0 && experts[row] < count) {
      rows_of[experts[row]].push_back(row);
    } else {
      std::fill_n(m.out + row * m.channels, m.channels, 0.0f);
    }
  }
  with_types(m, [&](auto format, auto block) {
    using Block = decltype(block);
    using Part = Product<decltype(format), Block>;
    std::vector<Matmul> parts;
    int64_t blocks = 0;
    for (int64_t expert = 0; expert < count; ++expert) {
      if (rows_of[expert].empty()) continue;
      Matmul& part = parts.emplace_back(m);
      part.words += expert * ceil_div(m.channels, kPanel) * Part::panel_words(m);
      part.rows = rows_of[expert].size();
      part.row_ids = rows_of[expert].data();
      blocks += Part::blocks_of_x(part);
    }

    Block* x = scratch<Block>(blocks);
    std::vector<Part> products;
    std::vector<int64_t> first_items = {0};
    for (const Matmul& part : parts) {
      first_items.push_back(first_items.back() + products.emplace_back(part, x).items());
      x += Part::blocks_of_x(part);
    }
    parallel_for(parts.size(), [&](int64_t part) {
      for (int64_t group = 0; group < products[part].groups(); ++group) products[part].fill(group);
    });
    parallel_for(first_items.back(), [&](int64_t item) {
      const auto after = std::upper_bound(first_items.begin(), first_items.end(), item);
      const Part& product = products[after - first_items.begin() - 1];
      for (int64_t slab = 0; slab < product.slabs(); ++slab) product.multiply(slab, item - after[-1]);
    });
  });
}

}  // namespace jetllama
