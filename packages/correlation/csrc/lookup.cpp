// Checks a look-up, allocates its results and picks its kernel.
#include "lookup.h"

#include <cmath>

#include "geomops/core/parallel_for.h"
#include "lookup/pack.h"
#include "lookup/pool_volume.h"

namespace geomops::correlation {
namespace {

using namespace lookup;

// The CPU gets its 16-bit maps as float32, having no quicker way to multiply them.
template <typename Body>
void dispatch(Dtype dtype, const Body& body) {
  if constexpr (std::is_same_v<Backend, Cuda>) {
    dispatch_floating(dtype, "the map", body);
  } else {
    require(dtype == Dtype::float32 || dtype == Dtype::float64, "the map is ", dtype, ", expected float32 or float64");
    dtype == Dtype::float32 ? body(Type<float>{}) : body(Type<double>{});
  }
}

Dtype wide_of(Dtype dtype) { return dtype == Dtype::float64 ? dtype : Dtype::float32; }

void add_level(Pyramid& pyramid, int64_t height, int64_t width) {
  require(pyramid.count < kMaxLevels, "there are too many levels, expected at most ", kMaxLevels);
  require(std::min(height, width) >= 0 && std::max(height, width) <= kMaxSide, "a map is ", height, " x ", width,
          ", expected sides of at most ", kMaxSide);
  pyramid.levels[pyramid.count++] = {int(height), int(width), pyramid.cells};
  pyramid.cells = checked_count(pyramid.cells + round_up(height * width, kCellMultiple), "pixels of an image");
}

Transposition checked_transposition(const Shape& map, int64_t levels, bool flat) {
  require(levels >= 1, "num_levels is ", levels, ", expected at least 1");
  const int rows = checked_count(flat ? map[2] : 1, "rows"), channels = checked_count(map[1], "channels");
  Transposition result{checked_count(checked_count(map[0], "images") * int64_t{rows}, "images"), rows, channels,
                       round_up(channels, kChannelMultiple)};
  for (int l = 0; l < levels; ++l) add_level(result.pyramid, flat ? 1 : map[2] >> l, map[3] >> l);
  return result;
}

Problem checked_problem(const Tensor& coords, const LookupSettings& settings) {
  require_axes(coords, "coords", 4);
  require(settings.size() >= 5 && settings.size() % 2 == 1, "the settings have ", settings.size(), " entries");
  Problem problem{};
  problem.flat = settings[2];
  const Transposition first =
      checked_transposition({coords.shape[0], settings[0], coords.shape[2], coords.shape[3]}, 1, problem.flat);
  problem.batch = int(coords.shape[0]);
  problem.plane = checked_count(coords.shape[2] * coords.shape[3], "pixels of an image");
  problem.images = first.images;
  problem.height = first.pyramid.levels[0].height;
  problem.width = first.pyramid.levels[0].width;
  problem.channels = first.padded_channels;
  for (size_t i = 3; i < settings.size(); i += 2) {
    add_level(problem.pyramid, problem.flat ? 1 : settings[i], settings[i + 1]);
  }
  require(settings[1] >= 0 && settings[1] <= kMaxRadius, "radius is ", settings[1], ", expected 0 to ", kMaxRadius);
  problem.radius = int(settings[1]);
  checked_count(int64_t{problem.pyramid.count} * problem.side() * problem.window_rows(), "outputs of a pixel");
  problem.cuts = ceil_div(problem.side(), kSpan);
  problem.span = ceil_div(problem.side(), problem.cuts);
  return problem;
}

Shape result_shape(const Problem& problem, const Tensor& coords) {
  return {problem.batch, problem.outputs(), coords.shape[2], coords.shape[3]};
}

// `like` is the tensor that the problem's sizes came from.
Positions checked_positions(const Problem& problem, const Tensor& coords, const Tensor& like) {
  const int axes = problem.flat && coords.shape[1] == 1 ? 1 : 2;
  require_contiguous(coords, "coords", wide_of(coords.dtype), {problem.batch, axes, like.shape[2], like.shape[3]});
  return {coords.data, axes, coords.dtype == Dtype::float64};
}

void require_aligned(const Tensor& tensor, const char* name) {
  require(reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0, name, " does not start at a multiple of 16 bytes");
}

Shape packed_shape(Dtype dtype, int images, int cells, int channels, bool by_slab) {
  const int slab = kSlabBytes / size_of(dtype);
  return by_slab ? Shape{images, channels / slab, cells, slab} : Shape{images, 1, cells, channels};
}

template <typename T>
Features<T> features(const Tensor& packed) {
  const Shape& shape = packed.shape;
  return {packed.as<T>(), shape[1] * shape[2] * shape[3], (shape[1] == 1 ? 1 : shape[2]) * Features<T>::kSlab,
          int(shape[3])};
}

template <typename T>
Maps<T> checked_maps(const Problem& problem, const Tensor& first, const Tensor& pyramid, const LookupSettings& settings,
                     std::optional<double> scale, bool tf32) {
  const auto checked = [&](const Tensor& map, const char* name, int cells) {
    const Shape shape = packed_shape(first.dtype, problem.images, cells, problem.channels, map.shape[1] != 1);
    require_contiguous(map, name, first.dtype, shape);
    require_aligned(map, name);
    return features<const T>(map);
  };
  return {checked(first, "the packed fmap1", problem.padded_pixels()),
          checked(pyramid, "the packed fmap2", problem.pyramid.cells),
          Wide<T>(scale.value_or(1 / std::sqrt(std::max<double>(settings[0], 1)))), tf32};
}

template <typename V>
StoredVolume<V> checked_volume(const Problem& problem, const Tensor& volume, Dtype dtype) {
  const Pyramid& pyramid = problem.pyramid;
  bool pooled = problem.flat && pyramid.count <= kPooledLevels;
  for (int l = 1; l < pyramid.count; ++l) pooled &= pyramid.levels[l].width == pyramid.levels[0].width >> l;
  const int columns = pooled ? round_up(pyramid.levels[0].width, kCellMultiple) : pyramid.cells;
  require_contiguous(volume, "the volume", dtype, {problem.images, problem.height * problem.width, columns});
  require_aligned(volume, "the volume");
  return {volume.as<const V>(), columns, pooled};
}

template <typename T>
Image<T> image_of(const Tensor& map) {
  return {map.as<T>(), map.strides[0], map.strides[1], map.strides[2], map.strides[3]};
}

}  // namespace

template <typename Backend>
Tensor Lookup<Backend>::pack(const Backend& on, const Tensor& map, int64_t levels, bool flat, bool by_slab) {
  require_axes(map, "the map", 4);
  const Transposition plan = checked_transposition(map.shape, levels, flat);
  Tensor packed;
  dispatch(map.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    packed =
        empty(on, map.dtype, packed_shape(map.dtype, plan.images, plan.pyramid.cells, plan.padded_channels, by_slab));
    parallel_for(on, plan.items(), PackMap<T>{plan, image_of<const T>(map), features<T>(packed)});
    for (int l = 1; l < levels; ++l) {
      const PoolLevel<T> pool{features<T>(packed), plan.pyramid.levels[l - 1], plan.pyramid.levels[l],
                              plan.padded_channels / PoolLevel<T>::kPiece, flat};
      parallel_for(on, int64_t{plan.images} * pool.coarse.padded_cells() * pool.pieces, pool);
    }
  });
  return packed;
}

template <typename Backend>
Tensor Lookup<Backend>::unpack(const Backend& on, const Tensor& grad, const Tensor& like,
                               const std::vector<int64_t>& shape, int64_t levels, bool flat) {
  require(shape.size() == 4, "the map has ", shape.size(), " axes, expected 4");
  const Shape map{shape[0], shape[1], shape[2], shape[3]};
  const Transposition plan = checked_transposition(map, levels, flat);
  require_contiguous(grad, "grad", wide_of(like.dtype), {plan.images, plan.pyramid.cells, plan.padded_channels});
  require_aligned(grad, "grad");
  Tensor result;
  dispatch(like.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    result = empty(on, like.dtype, map);
    parallel_for(on, plan.items(),
                 UnpackGradient<T>{plan, grad.as<const Wide<T>>(), image_of<T>(result), flat ? 0.5f : 0.25f});
  });
  return result;
}

template <typename Backend>
void Lookup<Backend>::pool_volume(const Backend& on, const Tensor& volume, int64_t height, int64_t width,
                                  int64_t levels, bool flat) {
  const Pyramid pyramid = checked_transposition({1, 1, height, width}, levels, flat).pyramid;
  require_contiguous(volume, "the volume", wide_of(volume.dtype), {volume.shape[0], volume.shape[1], pyramid.cells});
  const auto pool = [&](auto* data) {
    for (int l = 1; l < levels; ++l) {
      const PoolVolume<std::remove_pointer_t<decltype(data)>> body{
          data, volume.shape[0] * volume.shape[1], pyramid.cells, pyramid.levels[l - 1], pyramid.levels[l], flat};
      parallel_for(on, body.items(), body);
    }
  };
  volume.dtype == Dtype::float32 ? pool(volume.as<float>()) : pool(volume.as<double>());
}

template <typename Backend>
Tensor Lookup<Backend>::look_up(const Backend& on, const Tensor& first, const Tensor& pyramid,
                                const OptionalTensor& volume, const Tensor& coords, const LookupSettings& settings,
                                std::optional<double> scale, int64_t slope, bool tf32) {
  const Problem problem = checked_problem(coords, settings);
  const Positions positions = checked_positions(problem, coords, coords);
  Tensor result;
  dispatch(first.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    result = empty(on, first.dtype, result_shape(problem, coords));
    if (result.shape.elements() == 0) return;
    const Forward<T> job{problem, positions, int(slope), result.as<T>()};
    if (!volume) return multiply_windows(on, job, checked_maps<T>(problem, first, pyramid, settings, scale, tf32));
    if constexpr (std::is_same_v<T, BFloat16>) {  // on chips that multiply float32 faster
      if (volume->dtype == Dtype::float32) {
        return sample_volume(on, job, checked_volume<float>(problem, *volume, volume->dtype));
      }
    }
    sample_volume(on, job, checked_volume<T>(problem, *volume, first.dtype));
  });
  return result;
}

template <typename Backend>
std::pair<Tensor, Tensor> Lookup<Backend>::look_up_backward(const Backend& on, const std::vector<Tensor>& grads,
                                                            const std::vector<Tensor>& coords, const Tensor& first,
                                                            const Tensor& pyramid, const LookupSettings& settings,
                                                            std::optional<double> scale, bool want1, bool want2,
                                                            bool tf32, const OptionalTensor& bound) {
  require(!grads.empty() && grads.size() <= kMaxCalls && coords.size() == grads.size(), "there are ", grads.size(),
          " gradients and ", coords.size(), " coords, expected 1 to ", kMaxCalls, " of each");
  if (bound) require_like(*bound, "the bound", Dtype::float64, {});
  const Problem problem = checked_problem(coords[0], settings);
  std::pair<Tensor, Tensor> results;
  dispatch(first.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    Backward<T> job{problem, checked_maps<T>(problem, first, pyramid, settings, scale, tf32), int(grads.size())};
    for (int call = 0; call < job.calls; ++call) {
      require(grads[call].device == on.device && coords[call].device == on.device, "grad is on ", grads[call].device,
              " and coords on ", coords[call].device, ", expected the maps' device, ", on.device);
      require_contiguous(grads[call], "grad", first.dtype, result_shape(problem, coords[0]));
      job.grads[call] = grads[call].template as<const T>();
      job.positions[call] = checked_positions(problem, coords[call], coords[0]);
    }
    const auto start = [&](bool wanted, int cells, Tensor& result) {
      result = empty(on, wide_of(first.dtype), wanted ? Shape{problem.images, cells, problem.channels} : Shape{0});
      zero(on, result.as<Wide<T>>(), result.shape.elements());
      return wanted ? result.as<Wide<T>>() : nullptr;
    };
    job.first_grad = start(want1, problem.padded_pixels(), results.first);
    job.pyramid_grad = start(want2, problem.pyramid.cells, results.second);
    job.bound = bound ? bound->as<const double>() : nullptr;
    if (first.shape.elements() > 0 && pyramid.shape.elements() > 0) add_gradients(on, job);
  });
  return results;
}

template struct Lookup<Backend>;

}  // namespace geomops::correlation
