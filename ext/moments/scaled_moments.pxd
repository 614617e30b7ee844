# Double-double moments of p columns that store their own shift and scale, and can be merged.
#
# Merging chooses a shift and scale that suit the union of the rows, and converts both operands.

from libc.math cimport exp2, fabs, sqrt
from libc.string cimport memcpy

from core.double_double cimport DoubleDouble, add, multiply, multiply_add, two_sum
from core.memory cimport allocate
from core.simd cimport (
    LANES,
    count_vectors,
    get_lane,
    is_less,
    mask_and,
    splat,
    vec,
    vector_abs,
    vector_select,
)
from moments.packed_triangle cimport (
    RowCounts,
    add_outer_product,
    add_row_counts,
    broadcast_entry,
    clear_vectors,
    get_entry_pointer,
    get_row_offset,
    get_triangle_entry,
    pack_scaling,
    set_entry,
)
from packing.row_block cimport get_column
from packing.row_cache cimport RowCache, get_cached_row, get_cached_value
from packing.scaling cimport compute_deviation_scale, compute_scale


cdef enum:
    MAX_HALFLIVES = 600  # the decay weight of a row older than this is 0


# The sizes and workspace shared by a set of ScaledMoments.
cdef struct MomentLayout:
    Py_ssize_t column_count
    Py_ssize_t padded_column_count  # rounded up to a multiple of LANES
    int layer_count  # 2 under decay, otherwise 1
    Py_ssize_t vector_count  # in the triangles of all layers
    Py_ssize_t byte_count  # of one ScaledMoments and its trailing arrays
    double halflife  # 0 for no decay
    DoubleDouble* work
    vec* packed_scaling
    ScaledMoments* merged


# A header, followed in memory by the shifts, the scales and the packed triangles.
cdef struct ScaledMoments:
    RowCounts counts
    Py_ssize_t stop  # the position at which a row's decay weight would be 1


cdef inline double* get_shifts(const ScaledMoments* moments) noexcept nogil:
    return <double*>(moments + 1)


cdef inline double* get_scales(
    const ScaledMoments* moments, const MomentLayout* layout
) noexcept nogil:
    return get_shifts(moments) + layout.padded_column_count


cdef inline DoubleDouble* get_triangles(
    const ScaledMoments* moments, const MomentLayout* layout
) noexcept nogil:
    return <DoubleDouble*>(get_shifts(moments) + 2 * layout.padded_column_count)


cdef inline int init_moment_layout(
    MomentLayout* layout, Py_ssize_t p, double halflife, list allocations
) except -1:
    layout.column_count = p
    layout.padded_column_count = count_vectors(p) * LANES
    layout.layer_count = 2 if halflife else 1
    layout.vector_count = layout.layer_count * get_row_offset(p)
    layout.byte_count = (
        sizeof(ScaledMoments)
        + 2 * layout.padded_column_count * sizeof(double)
        + layout.vector_count * sizeof(DoubleDouble)
    )
    layout.halflife = halflife
    layout.work = <DoubleDouble*>allocate(allocations, 3 * count_vectors(p) * sizeof(DoubleDouble))
    layout.packed_scaling = <vec*>allocate(allocations, 2 * count_vectors(p) * sizeof(vec))
    layout.merged = <ScaledMoments*>allocate(allocations, layout.byte_count)
    return 0


cdef inline void clear_moments(ScaledMoments* moments) noexcept nogil:
    """Mark `moments` as empty. The scaling and triangles of empty moments are never read."""
    moments.counts = RowCounts(0, 0, 0)
    moments.stop = 0


cdef inline double compute_decay_weight(const MomentLayout* layout, Py_ssize_t age) noexcept nogil:
    """Return the decay over `age` rows."""
    if not layout.halflife:
        return 1
    return exp2(-age / layout.halflife) if age < MAX_HALFLIVES * layout.halflife else 0


cdef inline double find_max_deviation(
    double shift, const RowCache* cache, Py_ssize_t j, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Return the maximum |x_j - shift| over the valid rows of [start, stop)."""
    cdef const double* weights = get_column(&cache.block, 0) + (start - cache.start)
    cdef const double* values = get_column(&cache.block, j) + (start - cache.start)
    cdef Py_ssize_t vector_count = (stop - start) // LANES
    cdef vec maxima = splat(0)
    cdef vec deviation
    cdef double maximum = 0
    cdef Py_ssize_t i
    for i in range(vector_count):
        deviation = vector_abs((<const vec*>values)[i] - splat(shift))
        deviation = mask_and(is_less(splat(0), (<const vec*>weights)[i]), deviation)
        maxima = vector_select(is_less(maxima, deviation), deviation, maxima)
    for i in range(vector_count * LANES, stop - start):
        maximum = max(maximum, fabs(values[i] - shift) if weights[i] > 0 else 0)
    for i in range(LANES):
        maximum = max(maximum, get_lane(maxima, i))
    return maximum


cdef inline Py_ssize_t find_max_weight_position(
    const RowCache* cache, Py_ssize_t start, Py_ssize_t stop, const double* decay_weights
) noexcept nogil:
    """Return the last position of maximum decayed weight, or -1 if no weight is positive."""
    cdef Py_ssize_t max_weight_position = -1
    cdef double max_weight = 0
    cdef double weight
    cdef Py_ssize_t position
    for position in range(stop - 1, start - 1, -1):
        weight = get_cached_value(cache, position, 0) * decay_weights[position - stop]
        if weight > max_weight:
            max_weight = weight
            max_weight_position = position
    return max_weight_position


cdef inline void compute_block_moments(
    ScaledMoments* result,
    const MomentLayout* layout,
    const RowCache* cache,
    Py_ssize_t start,
    Py_ssize_t stop,
    const double* decay_weights,
) noexcept nogil:
    """Compute the moments of cached positions [start, stop), shifted by the row of maximum weight.

    `decay_weights[-age]` is the decay weight of the row at position stop - age.
    """
    cdef Py_ssize_t p = layout.column_count
    cdef double* shift = get_shifts(result)
    cdef double* scale = get_scales(result, layout)
    cdef DoubleDouble* triangles = get_triangles(result, layout)
    cdef Py_ssize_t max_weight_position = find_max_weight_position(
        cache, start, stop, decay_weights
    )
    cdef double weight
    cdef Py_ssize_t position, j
    clear_moments(result)
    result.stop = stop
    if max_weight_position < 0:
        return
    shift[0] = 0
    scale[0] = compute_scale(
        get_cached_value(cache, max_weight_position, 0) * decay_weights[max_weight_position - stop]
    )
    for j in range(1, p):
        shift[j] = get_cached_value(cache, max_weight_position, j)
        scale[j] = compute_deviation_scale(
            shift[j], find_max_deviation(shift[j], cache, j, start, stop)
        )
    pack_scaling(layout.packed_scaling, p, shift, scale)
    clear_vectors(triangles, layout.vector_count)
    for position in range(start, stop):
        weight = get_cached_value(cache, position, 0)
        if weight > 0:
            add_outer_product(
                triangles,
                triangles,
                p,
                layout.layer_count,
                get_cached_row(cache, position),
                layout.packed_scaling,
                weight * scale[0],
                decay_weights[position - stop],
                layout.work,
            )
            result.counts = add_row_counts(
                result.counts, RowCounts(1, 1, 1), decay_weights[position - stop]
            )


cdef inline bint has_variation(
    const ScaledMoments* moments, const MomentLayout* layout, Py_ssize_t j
) noexcept nogil:
    """Return whether column j differs from its shift; under decay, within MAX_HALFLIVES."""
    cdef const DoubleDouble* triangles = get_triangles(moments, layout)
    cdef double sum_of_squares = get_triangle_entry(triangles, j, j)
    cdef double second_layer_sum
    if layout.layer_count == 2:
        second_layer_sum = get_triangle_entry(triangles + layout.vector_count // 2, j, j)
        return second_layer_sum > exp2(-<double>MAX_HALFLIVES) * sum_of_squares > 0
    return sum_of_squares > 0


cdef inline void add_rescaled_moments(
    DoubleDouble* total,
    const double* shift,
    const double* scale,
    const ScaledMoments* source,
    const MomentLayout* layout,
    double decay,
) noexcept nogil:
    """Add `source`, multiplied by `decay`, to the triangles `total`, which use `shift` and `scale`.

    With d the old shift minus the new, m the first moments and W the sum of the weights, the
    moments M become M + d m' + (m + d W) d'.
    """
    if source.counts.row_count == 0 or decay == 0:
        return
    cdef Py_ssize_t p = layout.column_count
    cdef Py_ssize_t vectors_per_row = layout.padded_column_count // LANES
    cdef const DoubleDouble* triangles = get_triangles(source, layout)
    cdef const double* source_scale = get_scales(source, layout)
    cdef DoubleDouble* scale_ratios = layout.work
    cdef DoubleDouble* deltas = scale_ratios + vectors_per_row
    cdef DoubleDouble* first_moments = deltas + vectors_per_row
    cdef DoubleDouble value, weight_sum, factor, delta, shifted_moment
    cdef double weight_ratio = scale[0] / source_scale[0]
    cdef Py_ssize_t index = 0
    cdef Py_ssize_t i, v
    cdef int _layer
    clear_vectors(scale_ratios, 3 * vectors_per_row)
    get_entry_pointer(scale_ratios, 0)[0] = 1
    for i in range(1, p):
        get_entry_pointer(scale_ratios, i)[0] = (
            scale[i] / source_scale[i] if has_variation(source, layout, i) else 0
        )
        delta = two_sum(splat(get_shifts(source)[i] * scale[i]), splat(-shift[i] * scale[i]))
        set_entry(deltas, i, delta)
    for _layer in range(layout.layer_count):
        weight_ratio *= decay
        weight_sum = multiply(
            broadcast_entry(triangles + index, 0), DoubleDouble(splat(weight_ratio), splat(0))
        )
        for i in range(p):
            factor = DoubleDouble(
                splat(weight_ratio * get_entry_pointer(scale_ratios, i)[0]), splat(0)
            )
            value = multiply(broadcast_entry(triangles + index, 0), factor)
            set_entry(first_moments, i, value)
            delta = broadcast_entry(deltas, i)
            shifted_moment = multiply_add(delta, weight_sum, value)
            for v in range(i // LANES + 1):
                value = multiply(multiply(triangles[index], factor), scale_ratios[v])
                value = multiply_add(delta, first_moments[v], value)
                value = multiply_add(shifted_moment, deltas[v], value)
                total[index] = add(total[index], value)
                index += 1


cdef inline void merge_moments(
    ScaledMoments* total, const ScaledMoments* other, const MomentLayout* layout
) noexcept nogil:
    """Merge `other` into `total`. Each column keeps the shift that is nearer the combined mean."""
    if other.counts.row_count == 0:
        return
    if total.counts.row_count == 0:
        memcpy(total, other, layout.byte_count)
        return
    cdef ScaledMoments* merged = layout.merged
    cdef double* shift = get_shifts(merged)
    cdef double* scale = get_scales(merged, layout)
    cdef const ScaledMoments* operands[2]
    cdef double decays[2]
    cdef double weight_sums[2]
    cdef double shifts[2]
    cdef const DoubleDouble* triangle
    cdef double weight_scale = min(get_scales(total, layout)[0], get_scales(other, layout)[0])
    cdef double total_weight = 0
    cdef double mean, mean_square, deviation, max_deviation
    cdef Py_ssize_t j
    cdef int m
    operands[0] = total
    operands[1] = other
    clear_moments(merged)
    merged.stop = max(total.stop, other.stop)
    for m in range(2):
        decays[m] = compute_decay_weight(layout, merged.stop - operands[m].stop)
        weight_sums[m] = get_triangle_entry(get_triangles(operands[m], layout), 0, 0) * decays[m]
        weight_sums[m] *= weight_scale / get_scales(operands[m], layout)[0]
        total_weight += weight_sums[m]
        merged.counts = add_row_counts(merged.counts, operands[m].counts, decays[m])
    shift[0] = 0
    scale[0] = compute_scale(total_weight) * weight_scale
    for j in range(1, layout.column_count):
        mean = 0  # relative to shifts[0]
        for m in range(2):
            triangle = get_triangles(operands[m], layout)
            shifts[m] = get_shifts(operands[m])[j]
            deviation = get_triangle_entry(triangle, j, 0) / get_triangle_entry(triangle, 0, 0)
            deviation /= get_scales(operands[m], layout)[j]
            mean += weight_sums[m] / total_weight * (shifts[m] - shifts[0] + deviation)
        shift[j] = shifts[1] if fabs(shifts[1] - shifts[0] - mean) <= fabs(mean) else shifts[0]
        max_deviation = 0
        for m in range(2):
            triangle = get_triangles(operands[m], layout)
            deviation = fabs(shifts[m] - shift[j])
            if has_variation(operands[m], layout, j):
                mean_square = get_triangle_entry(triangle, j, j)
                mean_square /= get_triangle_entry(triangle, 0, 0)
                deviation += sqrt(mean_square) / get_scales(operands[m], layout)[j]
            max_deviation = max(max_deviation, sqrt(weight_sums[m] / total_weight) * deviation)
        scale[j] = compute_deviation_scale(shift[j], max_deviation)
    clear_vectors(get_triangles(merged, layout), layout.vector_count)
    for m in range(2):
        add_rescaled_moments(
            get_triangles(merged, layout), shift, scale, operands[m], layout, decays[m]
        )
    memcpy(total, merged, layout.byte_count)
