#include "windows.h"

#include "geomops/core/map_rows.h"

namespace geomops::sparsetensor {
namespace {

GEOMOPS_HD int lowest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(bits) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

// Calls use(i, fetch(i, row)), in order, for each i below `count` whose row = entries[i * step] is present. Most are
// absent, so they are sifted first; and a few fetches are made together, so that their loads overlap.
template <int kTogether, typename Fetch, typename Use>
GEOMOPS_HD void for_present(const int* entries, int64_t step, int count, const Fetch& fetch, const Use& use) {
  for (int first = 0; first < count; first += 32) {
    uint32_t present = 0;
    const int* entry = entries + first * step;
    GEOMOPS_UNROLL
    for (int i = 0; i < 32; ++i, entry += step) {
      if (i < count - first && *entry >= 0) present |= 1u << i;
    }
    while (present != 0) {
      const int spare = first + lowest_bit(present);
      const auto chosen = make_pack<kTogether>([&](int) {
        const int i = present ? first + lowest_bit(present) : -1;
        present &= present - 1;
        return i;
      });
      const auto fetched = make_pack<kTogether>([&](int j) {
        const int i = chosen[j] < 0 ? spare : chosen[j];
        return fetch(i, entries[i * step]);
      });
      GEOMOPS_UNROLL
      for (int j = 0; j < kTogether; ++j) {
        if (chosen[j] >= 0) use(chosen[j], fetched[j]);
      }
    }
  }
}

#ifdef __CUDACC__
constexpr int kLoadsInFlight = 4;
#else
constexpr int kLoadsInFlight = 1;  // the processor looks ahead by itself
#endif

template <typename A, typename B>
struct Both {
  A first;
  B second;
};

template <typename A, typename B>
GEOMOPS_HD Both<A, B> both(const A& first, const B& second) {
  return {first, second};
}

struct Table {
  const int *neighbours, *order;
  int taps, length;

  Table(const Tensor& entries, const OptionalTensor& rows) : neighbours(entries.as<int>()), order(nullptr) {
    require_axes(entries, "neighbours", 2);
    taps = checked_count(entries.rows(), "taps");
    length = checked_count(entries.columns(), "rows");
    contiguous_ints(entries, "neighbours", {taps, length});
    if (rows) order = contiguous_ints(*rows, "order", {length});
  }

  // The output row of a column.
  GEOMOPS_HD int64_t operator()(int64_t position) const { return order ? order[position] : position; }

  template <typename Fetch, typename Use>
  GEOMOPS_HD void for_taps(int64_t position, const Fetch& fetch, const Use& use) const {
    for_present<kLoadsInFlight>(neighbours + position, length, taps, fetch, use);
  }
};

template <typename T>
struct PlainSum {
  Table table;
  Matrix<const T> rows;
  const int *input_counts, *output_counts;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t position, const Columns& columns) const {
    constexpr int N = Columns::kCount;
    Pack<Wide<T>, N> sums{};
    table.for_taps(
        position, [&](int, int row) { return both(columns.view(rows, row), input_counts ? input_counts[row] : 1); },
        [&](int, const auto& term) {
          const Wide<T> share = input_counts ? Wide<T>{1} / term.second : 1;
          GEOMOPS_UNROLL
          for (int i = 0; i < N; ++i) sums[i] += widen(term.first[i]) * share;
        });
    if (!output_counts) return make_pack<N>([&](int i) { return T(sums[i]); });
    const Wide<T> count = std::max(output_counts[table(position)], 1);
    return make_pack<N>([&](int i) { return T(sums[i] / count); });
  }
};

template <typename T>
struct WeightedSum {
  Table table;
  Matrix<const T> rows, weight, bias;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t position, const Columns& columns) const {
    constexpr int N = Columns::kCount;
    Pack<Wide<T>, N> sums{};
    if (bias) {
      const auto initial = columns.view(bias, 0);
      sums = make_pack<N>([&](int i) { return widen(initial[i]); });
    }
    table.for_taps(
        position, [&](int, int row) { return columns.view(rows, row); },
        [&](int tap, const auto& row) {
          const auto factors = columns.view(weight, tap);
          GEOMOPS_UNROLL
          for (int i = 0; i < N; ++i) sums[i] += widen(row[i]) * widen(factors[i]);
        });
    return make_pack<N>([&](int i) { return T(sums[i]); });
  }
};

// Item part * taps + tap walks along that tap's entries. A part's taps run together and share their rows in the cache.
template <typename T>
struct PartProducts {
  Table table;
  Matrix<const T> rows, others;
  int part_length;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t item, const Columns& columns) const {
    constexpr int N = Columns::kCount;
    const int first = static_cast<int>(item / table.taps) * part_length;
    Pack<Wide<T>, N> sums{};
    for_present<kLoadsInFlight>(
        table.neighbours + item % table.taps * table.length + first, 1, std::min(part_length, table.length - first),
        [&](int at, int row) { return both(columns.view(rows, row), columns.view(others, table(first + at))); },
        [&](int, const auto& term) {
          GEOMOPS_UNROLL
          for (int i = 0; i < N; ++i) sums[i] += widen(term.first[i]) * widen(term.second[i]);
        });
    return sums;
  }
};

template <typename T>
struct Maximum {
  Table table;
  Matrix<const T> rows;
  Matrix<int> winners;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t position, const Columns& columns) const {
    constexpr int N = Columns::kCount;
    Pack<Wide<T>, N> best{};
    auto taps = make_pack<N>([](int) { return -1; });
    table.for_taps(
        position, [&](int, int row) { return columns.view(rows, row); },
        [&](int tap, const auto& row) {
          GEOMOPS_UNROLL
          for (int i = 0; i < N; ++i) {
            const Wide<T> value = widen(row[i]);
            const bool wins = (taps[i] < 0) | (!(value <= best[i]) & (best[i] == best[i]));
            best[i] = wins ? value : best[i];
            taps[i] = wins ? tap : taps[i];
          }
        });
    if (winners) columns.store(winners, table(position), taps);
    return make_pack<N>([&](int i) { return T(best[i]); });
  }
};

template <typename T>
struct SumOfWinners {
  Table table;
  Matrix<const T> rows;
  Matrix<const int> winners;
  bool reversed;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t position, const Columns& columns) const {
    constexpr int N = Columns::kCount;
    const int64_t output = table(position);
    Pack<Wide<T>, N> sums{};
    table.for_taps(
        position,
        [&](int, int row) { return both(columns.view(rows, row), columns.view(winners, reversed ? row : output)); },
        [&](int tap, const auto& term) {
          const int wanted = reversed ? table.taps - 1 - tap : tap;
          GEOMOPS_UNROLL
          for (int i = 0; i < N; ++i) {
            const Wide<T> value = widen(term.first[i]);
            sums[i] += term.second[i] == wanted ? value : 0;
          }
        });
    return make_pack<N>([&](int i) { return T(sums[i]); });
  }
};

template <typename T>
struct SumOfTies {
  Table table;
  Matrix<const T> rows, keys, output_keys;

  template <typename Columns>
  GEOMOPS_HD auto operator()(int64_t position, const Columns& columns) const {
    constexpr int N = Columns::kCount;
    const auto own = columns.view(output_keys, table(position));
    Pack<Wide<T>, N> sums{};
    table.for_taps(
        position, [&](int, int row) { return both(columns.view(rows, row), columns.view(keys, row)); },
        [&](int, const auto& term) {
          GEOMOPS_UNROLL
          for (int i = 0; i < N; ++i) {
            const Wide<T> value = widen(term.first[i]), key = widen(term.second[i]), wanted = widen(own[i]);
            sums[i] += (key == wanted) | ((key != key) & (wanted != wanted)) ? value : 0;
          }
        });
    return make_pack<N>([&](int i) { return T(sums[i]); });
  }
};

int checked_channels(const Tensor& rows) {
  require_axes(rows, "features", 2);
  return checked_count(rows.columns(), "channels");
}

const int* counts_or_null(const OptionalTensor& counts, int64_t rows) {
  return counts ? contiguous_ints(*counts, "counts", {rows}) : nullptr;
}

}  // namespace

template <typename Backend>
Tensor Windows<Backend>::window_sum(const Backend& on, const Tensor& rows, const Tensor& neighbours,
                                    const OptionalTensor& order, const OptionalTensor& weight,
                                    const OptionalTensor& bias, const OptionalTensor& input_counts,
                                    const OptionalTensor& output_counts) {
  const Table table(neighbours, order);
  const int channels = checked_channels(rows);
  if (weight) require_like(*weight, "kernel", rows.dtype, {table.taps, channels});
  if (bias) require_like(*bias, "bias", rows.dtype, {1, channels});
  require(weight ? !input_counts && !output_counts : !bias, "got counts with a kernel, or a bias without one");
  return dispatch_floating(rows.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, rows.dtype, {table.length, channels});
    const WeightedSum<T> weighted{table, rows.matrix<const T>(), matrix_or_null<const T>(weight),
                                  matrix_or_null<const T>(bias)};
    const RowWidth<T> width(channels, weighted.rows, weighted.weight, weighted.bias, out.matrix<T>());
    if (weight) {
      map_rows(on, table.length, width, weighted, out.matrix<T>(), table);
    } else {
      const PlainSum<T> plain{table, weighted.rows, counts_or_null(input_counts, rows.rows()),
                              counts_or_null(output_counts, table.length)};
      map_rows(on, table.length, width, plain, out.matrix<T>(), table);
    }
    return out;
  });
}

template <typename Backend>
Tensor Windows<Backend>::window_products(const Backend& on, const Tensor& rows, const Tensor& others,
                                         const Tensor& neighbours, const OptionalTensor& order) {
  const Table table(neighbours, order);
  const int channels = checked_channels(rows);
  require_like(others, "the gradient", rows.dtype, {table.length, channels});
  // Enough items to fill a GPU, and the same on every device.
  constexpr int kItems = 1 << 16;
  const int most_parts = std::max(64, kItems / std::max(table.taps, 1));
  const int part_length = round_up(std::max(ceil_div(table.length, most_parts), 1), 32);
  const int64_t parts = ceil_div(int64_t{table.length}, part_length);
  return dispatch_floating(rows.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, sizeof(T) == 8 ? Dtype::float64 : Dtype::float32, {parts, table.taps, channels});
    const Matrix<Wide<T>> sums{out.as<Wide<T>>(), channels, 1};
    const PartProducts<T> products{table, rows.matrix<const T>(), others.matrix<const T>(), part_length};
    map_rows(on, parts * table.taps, RowWidth<T>(channels, products.rows, products.others, sums), products, sums);
    return out;
  });
}

template <typename Backend>
std::tuple<Tensor, Tensor> Windows<Backend>::window_max(const Backend& on, const Tensor& rows, const Tensor& neighbours,
                                                        const OptionalTensor& order, bool with_winners) {
  const Table table(neighbours, order);
  const int channels = checked_channels(rows);
  return dispatch_floating(rows.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, rows.dtype, {table.length, channels});
    Tensor winners = empty(on, Dtype::int32, {with_winners ? table.length : 0, channels});
    const Maximum<T> maximum{table, rows.matrix<const T>(), with_winners ? winners.matrix<int>() : Matrix<int>{}};
    const RowWidth<T> width(channels, maximum.rows, maximum.winners, out.matrix<T>());
    map_rows(on, table.length, width, maximum, out.matrix<T>(), table);
    return std::tuple(std::move(out), std::move(winners));
  });
}

template <typename Backend>
Tensor Windows<Backend>::window_select(const Backend& on, const Tensor& rows, const Tensor& winners,
                                       const Tensor& neighbours, const OptionalTensor& order, bool reversed) {
  const Table table(neighbours, order);
  const int channels = checked_channels(rows);
  require_like(winners, "winners", Dtype::int32, {reversed ? rows.rows() : table.length, channels});
  return dispatch_floating(rows.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, rows.dtype, {table.length, channels});
    const SumOfWinners<T> sum{table, rows.matrix<const T>(), winners.matrix<const int>(), reversed};
    map_rows(on, table.length, RowWidth<T>(channels, sum.rows, sum.winners, out.matrix<T>()), sum, out.matrix<T>(),
             table);
    return out;
  });
}

template <typename Backend>
Tensor Windows<Backend>::window_ties(const Backend& on, const Tensor& rows, const Tensor& keys,
                                     const Tensor& output_keys, const Tensor& neighbours, const OptionalTensor& order) {
  const Table table(neighbours, order);
  const int channels = checked_channels(rows);
  require_like(keys, "keys", rows.dtype, rows.shape);
  require_like(output_keys, "output_keys", rows.dtype, {table.length, channels});
  return dispatch_floating(rows.dtype, "features", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, rows.dtype, output_keys.shape);
    const SumOfTies<T> sum{table, rows.matrix<const T>(), keys.matrix<const T>(), output_keys.matrix<const T>()};
    const RowWidth<T> width(channels, sum.rows, sum.keys, sum.output_keys, out.matrix<T>());
    map_rows(on, table.length, width, sum, out.matrix<T>(), table);
    return out;
  });
}

template struct Windows<Backend>;

}  // namespace geomops::sparsetensor
