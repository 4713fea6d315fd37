#include <cmath>

#include "geomops/core/parallel_for.h"
#include "products.h"

namespace geomops::sparsetensor {
namespace {

constexpr int kMaxCornerAxes = 16;

// Worked in float64, which holds every int32 exactly.
template <typename Point, typename Weight>
struct FindCorner {
  Matrix<const Point> points;
  int axes, stride[kMaxCornerAxes];
  Matrix<int32_t> corners;
  Weight* weights;
  bool* fits;

  GEOMOPS_HD void operator()(int64_t corner) const {
    const int64_t point = corner >> axes;
    bool all_fit = write(corner, 0, rint(double{widen(points(point, 0))}));
    double weight = 1;
    for (int axis = 0; axis < axes; ++axis) {
      const double position = widen(points(point, axis + 1)), step = stride[axis];
      const double low = floor(position / step) * step, beyond = (position - low) / step;
      const bool high = corner >> axis & 1;
      all_fit &= write(corner, axis + 1, high ? low + step : low);
      weight *= high ? beyond : 1 - beyond;
    }
    weights[corner] = static_cast<Weight>(weight);
    fits[corner] = all_fit;
  }

  GEOMOPS_HD bool write(int64_t corner, int column, double value) const {
    const bool fit = value >= INT32_MIN && value <= INT32_MAX;  // false for NaN
    corners(corner, column) = fit ? static_cast<int32_t>(value) : 0;
    return fit;
  }
};

}  // namespace

template <typename Backend>
std::tuple<Tensor, Tensor, Tensor> Corners<Backend>::cell_corners(const Backend& on, const Tensor& points,
                                                                  const std::vector<int>& stride, bool wide) {
  const int axes = static_cast<int>(stride.size());
  require(axes <= kMaxCornerAxes, "the number of axes to interpolate over is ", axes, ", expected at most ",
          kMaxCornerAxes);
  require(points.shape == Shape{points.rows(), axes + 1}, "query has shape ", points.shape, ", expected [M, ", axes + 1,
          "]");
  for (const int step : stride) require(step > 0, "cannot interpolate at a tensor stride of ", step);
  const int count = checked_count(int64_t{checked_count(points.rows(), "points")} << axes, "corners");
  Tensor corners = empty(on, Dtype::int32, {count, axes + 1});
  Tensor weights = empty(on, wide ? Dtype::float64 : Dtype::float32, {points.rows(), 1 << axes});
  Tensor fits = empty(on, Dtype::boolean, weights.shape);
  dispatch_floating(points.dtype, "query", [&](auto type) {
    using Point = typename decltype(type)::type;
    const auto find = [&](auto* out) {
      FindCorner<Point, std::remove_pointer_t<decltype(out)>> body{points.matrix<const Point>(), axes, {},
                                                                   corners.matrix<int32_t>(),    out,  fits.as<bool>()};
      std::copy(stride.begin(), stride.end(), body.stride);
      parallel_for(on, count, body);
    };
    wide ? find(weights.as<double>()) : find(weights.as<float>());
  });
  return {std::move(corners), std::move(weights), std::move(fits)};
}

template struct Corners<Backend>;

}  // namespace geomops::sparsetensor
