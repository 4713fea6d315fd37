#include "geomops/group/extremum.h"
#include "geomops/group/reduce.h"
#include "reductions.h"
#include "spread.h"

namespace geomops::scatter {
namespace {

template <typename Backend>
Tensor find_extrema(const Backend& on, const Tensor& src, const GroupsArgument& by, bool largest, bool nan_is_absent,
                    Matrix<int32_t> winners, Matrix<int64_t> wide_winners) {
  return dispatch_number(src.dtype, "src", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, src.dtype, src.shape.with_rows(by.groups));
    const Extremum<T> reducer{{src.matrix<const T>()},
                              Wide<T>(largest ? 1 : -1),
                              nan_is_absent,
                              by.rows,
                              out.matrix<T>(),
                              winners,
                              wide_winners};
    const RowWidth<T> width(src.columns(), reducer.matrix, reducer.out);
    reduce_segments(on, Grouping<Backend>::sorted(on, by).segments, width, reducer);
    return out;
  });
}

}  // namespace

template <typename Backend>
std::tuple<Tensor, Tensor> Extrema<Backend>::extremum(const Backend& on, const Tensor& src, const Tensor& groups,
                                                      std::optional<int64_t> size, bool largest, bool nan_is_absent,
                                                      bool wide) {
  checked_channels(src, "src");
  const GroupsArgument by(groups, src.rows(), size);
  Tensor winners = empty(on, wide ? Dtype::int64 : Dtype::int32, src.shape.with_rows(by.groups));
  Tensor values =
      find_extrema(on, src, by, largest, nan_is_absent, wide ? Matrix<int32_t>{} : winners.matrix<int32_t>(),
                   wide ? winners.matrix<int64_t>() : Matrix<int64_t>{});
  return {std::move(values), std::move(winners)};
}

template <typename Backend>
Tensor Extrema<Backend>::extremum_values(const Backend& on, const Tensor& src, const Tensor& groups,
                                         std::optional<int64_t> size, bool largest, bool nan_is_absent) {
  checked_channels(src, "src");
  return find_extrema(on, src, GroupsArgument(groups, src.rows(), size), largest, nan_is_absent, {}, {});
}

template <typename Backend>
Tensor Extrema<Backend>::route(const Backend& on, const Tensor& values, const Tensor& groups, const Tensor& winners,
                               int64_t rows) {
  const int channels = checked_channels(values, "values");
  const GroupsArgument by(groups, rows, values.rows());
  const bool wide = winners.dtype == Dtype::int64;
  require_like(winners, "winners", wide ? Dtype::int64 : Dtype::int32, values.shape);
  return dispatch_floating(values.dtype, "values", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, values.dtype, values.shape.with_rows(rows));
    const auto send = [&](auto winner_type) {
      using Winner = typename decltype(winner_type)::type;
      const Route<T, Winner> body{values.matrix<const T>(), winners.matrix<const Winner>()};
      spread(on, by, RowWidth<T>(channels, body.values, body.winners, out.matrix<T>()), body, out.matrix<T>());
    };
    wide ? send(Type<int64_t>{}) : send(Type<int32_t>{});
    return out;
  });
}

template struct Extrema<Backend>;

}  // namespace geomops::scatter
