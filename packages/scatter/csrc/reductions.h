// Reductions from rows to groups, and their gradients. Values are vectors or matrices, `groups` is described in
// grouping.h, and `size` is the number of groups.
#pragma once

#include <tuple>

#include "grouping.h"

namespace geomops::scatter {

inline int checked_channels(const Tensor& values, const char* name) {
  require(values.shape.axes == 1 || values.shape.axes == 2, name, " has shape ", values.shape,
          ", expected 1 or 2 axes");
  return checked_count(values.columns(), "channels");
}

// The dtype of Wide<T>, for a floating T.
inline Dtype wide_dtype(Dtype dtype) { return dtype == Dtype::float64 ? dtype : Dtype::float32; }

template <typename Backend>
struct Sums {
  // (initial + sum), over the group's size if `mean`.
  static Tensor sum(const Backend& on, const Tensor& src, const Tensor& groups, const OptionalTensor& initial,
                    std::optional<int64_t> size, bool mean);
  // The transpose of sum(): each row gets its group's value, over the group's size if `mean`.
  static Tensor gather(const Backend& on, const Tensor& values, const Tensor& groups, int64_t rows, bool mean);
};

template <typename Backend>
struct Extrema {
  // The largest or smallest values, and the first rows that hold them (the row count if none does), in int64 if
  // `wide`. NaN never wins. An empty group gives 0; so does one of only NaN if `nan_is_absent`, else infinity.
  static std::tuple<Tensor, Tensor> extremum(const Backend& on, const Tensor& src, const Tensor& groups,
                                             std::optional<int64_t> size, bool largest, bool nan_is_absent, bool wide);
  static Tensor extremum_values(const Backend& on, const Tensor& src, const Tensor& groups, std::optional<int64_t> size,
                                bool largest, bool nan_is_absent);
  // Sends each of a group's values to the row that won it. The other rows get 0.
  static Tensor route(const Backend& on, const Tensor& values, const Tensor& groups, const Tensor& winners,
                      int64_t rows);
};

template <typename Backend>
struct Products {
  static Tensor product(const Backend& on, const Tensor& src, const Tensor& groups, int64_t size);
};

template <typename Backend>
struct Softmax {
  static Tensor softmax(const Backend& on, const Tensor& src, const Tensor& groups, int64_t size);
  static Tensor softmax_gradient(const Backend& on, const Tensor& grad, const Tensor& result, const Tensor& groups,
                                 int64_t size);
  // Both add `eps` to the sum of exp(value - peak). Only log_sum_exp() skips NaN, and gives 0 for an empty group.
  static Tensor log_softmax(const Backend& on, const Tensor& src, const Tensor& groups, int64_t size, double eps);
  static Tensor log_sum_exp(const Backend& on, const Tensor& src, const Tensor& groups, int64_t size, double eps);
  // Shares each group's `grad`, which is wide, among its rows as their softmax does, and adds `base`.
  static Tensor log_sum_exp_gradient(const Backend& on, const Tensor& grad, const Tensor& src, const Tensor& groups,
                                     const OptionalTensor& base, double eps, bool nan_is_absent);
};

template <typename Backend>
struct Deviations {
  // Each group's sum of squared distances from its mean, which is wide.
  static Tensor squared_distances(const Backend& on, const Tensor& src, const Tensor& groups, int64_t size);
  // Each row less its group's mean, times its group's `scale`, which is wide.
  static Tensor centre(const Backend& on, const Tensor& src, const Tensor& groups, const Tensor& scale);
};

}  // namespace geomops::scatter
