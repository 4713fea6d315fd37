#include "geomops/group/reduce.h"
#include "geomops/group/sum.h"
#include "reductions.h"

namespace geomops::scatter {
namespace {

template <typename T>
struct Product : Rows<T> {
  using State = Wide<T>;
  Matrix<T> out;

  GEOMOPS_HD static void clear(State& state) { state = 1; }
  GEOMOPS_HD static void merge(State& state, State later) { state *= later; }

  template <typename Columns>
  GEOMOPS_HD void finish(int group, int, const Columns& columns, const Pack<State, Columns::kCount>& product) const {
    columns.store(out, group, make_pack<Columns::kCount>([&](int i) { return T(product[i]); }));
  }
};

}  // namespace

template <typename Backend>
Tensor Products<Backend>::product(const Backend& on, const Tensor& src, const Tensor& groups, int64_t size) {
  const int channels = checked_channels(src, "src");
  const GroupsArgument by(groups, src.rows(), size);
  return dispatch_number(src.dtype, "src", [&](auto type) {
    using T = typename decltype(type)::type;
    Tensor out = empty(on, src.dtype, src.shape.with_rows(size));
    const Product<T> reducer{{src.matrix<const T>()}, out.matrix<T>()};
    const RowWidth<T> width(channels, reducer.matrix, reducer.out);
    reduce_segments(on, Grouping<Backend>::sorted(on, by).segments, width, reducer);
    return out;
  });
}

template struct Products<Backend>;

}  // namespace geomops::scatter
