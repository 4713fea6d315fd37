// The entry points of the look-up. lookup/problem.h explains the words and the packed form of a map.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "geomops/core/tensor.h"

namespace geomops::correlation {

// The maps' channels, the radius, whether the look-up is 1-D, and then each level's height and width.
using LookupSettings = std::vector<int64_t>;

template <typename Backend>
struct Lookup {
  // A map and its pooled levels as [images, slabs, cells, channels of a slab]. Unless `by_slab`, there is one slab.
  static Tensor pack(const Backend& on, const Tensor& map, int64_t levels, bool flat, bool by_slab);

  // The gradient of such a map, from the [images, cells, padded channels] one of its levels. `like` gives the dtype.
  static Tensor unpack(const Backend& on, const Tensor& grad, const Tensor& like, const std::vector<int64_t>& shape,
                       int64_t levels, bool flat);

  // Fills the other levels of a float32 or float64 [images, pixels, cells] volume from level 0, which is `height` x
  // `width`.
  static void pool_volume(const Backend& on, const Tensor& volume, int64_t height, int64_t width, int64_t levels,
                          bool flat);

  // The result, or with `slope` 1 or 2 its derivative along x or y. Products come from `volume` if there is one.
  static Tensor look_up(const Backend& on, const Tensor& first, const Tensor& pyramid, const OptionalTensor& volume,
                        const Tensor& coords, const LookupSettings& settings, std::optional<double> scale,
                        int64_t slope, bool tf32);

  // The gradients of `first` and `pyramid`, summed over several calls. One that is not wanted has no elements. Given a
  // `bound` on any one gradient times any one feature, the pyramid's repeats bit for bit.
  static std::pair<Tensor, Tensor> look_up_backward(const Backend& on, const std::vector<Tensor>& grads,
                                                    const std::vector<Tensor>& coords, const Tensor& first,
                                                    const Tensor& pyramid, const LookupSettings& settings,
                                                    std::optional<double> scale, bool want1, bool want2, bool tf32,
                                                    const OptionalTensor& bound);
};

}  // namespace geomops::correlation
