# Double-double arithmetic (about 104 bits) on vectors, and the fused type `number`, with which one
# routine compiles for both precisions. The error-free transformations need -ffp-contract=off.

from core.simd cimport HAS_FMA, LANES, get_lane, muladd, splat, vec, vector_select


# The unevaluated sum hi + lo. It is normalized if |lo| is at most half an ulp of hi.
cdef struct DoubleDouble:
    vec hi
    vec lo


ctypedef fused number:
    vec
    DoubleDouble


cdef inline DoubleDouble two_sum(vec a, vec b) noexcept nogil:
    """Return a + b exactly (Knuth)."""
    cdef vec total = a + b
    cdef vec b_part = total - a
    return DoubleDouble(total, (a - (total - b_part)) + (b - b_part))


cdef inline DoubleDouble renormalize(vec large, vec small) noexcept nogil:
    """Return large + small, normalized. Exact if |large| >= |small|."""
    cdef vec total = large + small
    return DoubleDouble(total, small - (total - large))


cdef inline DoubleDouble split_veltkamp(vec a) noexcept nogil:
    """Return `a` as the sum of two 26-bit parts."""
    cdef vec scaled = a * splat(134217729.0)  # 2^27 + 1
    cdef vec hi = scaled - (scaled - a)
    return DoubleDouble(hi, a - hi)


cdef inline DoubleDouble two_product(vec a, vec b) noexcept nogil:
    """Return a b exactly, by FMA if available and otherwise by Dekker's method."""
    cdef vec product = a * b
    cdef DoubleDouble x, y
    if HAS_FMA:
        return DoubleDouble(product, muladd(a, b, -product))
    x = split_veltkamp(a)
    y = split_veltkamp(b)
    return DoubleDouble(
        product, ((x.hi * y.hi - product) + x.hi * y.lo + x.lo * y.hi) + x.lo * y.lo
    )


cdef inline DoubleDouble multiply_unnormalized(DoubleDouble a, DoubleDouble b) noexcept nogil:
    cdef DoubleDouble product = two_product(a.hi, b.hi)
    return DoubleDouble(product.hi, muladd(a.lo, b.hi, muladd(a.hi, b.lo, product.lo)))


cdef inline DoubleDouble add_unnormalized(DoubleDouble a, DoubleDouble b) noexcept nogil:
    """Return a + b with an error of about 2^-104 (|a| + |b|)."""
    cdef DoubleDouble total = two_sum(a.hi, b.hi)
    return DoubleDouble(total.hi, a.lo + (total.lo + b.lo))


cdef inline DoubleDouble accumulate_product(
    DoubleDouble total, DoubleDouble a, DoubleDouble b
) noexcept nogil:
    """Return total + a b, unnormalized. One FMA recovers the errors of the product and the sum."""
    if not HAS_FMA:
        return add_unnormalized(total, multiply_unnormalized(a, b))
    cdef vec hi = total.hi + a.hi * b.hi
    cdef vec increment = hi - total.hi
    cdef vec error = muladd(a.lo, b.hi, muladd(a.hi, b.lo, muladd(a.hi, b.hi, -increment)))
    return DoubleDouble(hi, total.lo + ((total.hi - (hi - increment)) + error))


cdef inline DoubleDouble accumulate_biased_product(
    DoubleDouble total, DoubleDouble a, DoubleDouble b
) noexcept nogil:
    """Return total + a b, unnormalized, in fewer operations. Requires |a b| < |total| / 2."""
    if not HAS_FMA:
        return accumulate_product(total, a, b)
    cdef vec hi = muladd(a.hi, b.hi, total.hi)
    cdef vec error = muladd(a.hi, b.hi, total.hi - hi)
    return DoubleDouble(hi, total.lo + muladd(a.lo, b.hi, muladd(a.hi, b.lo, error)))


cdef inline vec compute_double_double_dot(
    const DoubleDouble* values,
    Py_ssize_t stride,
    const double* hi,
    const double* lo,
    Py_ssize_t count,
) noexcept nogil:
    """Return the sum of values[j stride] (hi[j] + lo[j]) over j < count, rounded once."""
    cdef DoubleDouble total = DoubleDouble(splat(0), splat(0))
    cdef Py_ssize_t j
    for j in range(count):
        total = accumulate_product(
            total, values[j * stride], DoubleDouble(splat(hi[j]), splat(lo[j]))
        )
    return total.hi + total.lo


cdef inline void set_number(number* target, vec value) noexcept nogil:
    if number is DoubleDouble:
        target[0] = DoubleDouble(value, splat(0))
    else:
        target[0] = value


cdef inline vec to_double(number a) noexcept nogil:
    """Return the normalized `a` rounded to double precision."""
    if number is DoubleDouble:
        return a.hi
    else:
        return a


cdef inline number negate(number a) noexcept nogil:
    if number is DoubleDouble:
        return DoubleDouble(-a.hi, -a.lo)
    else:
        return -a


cdef inline number add(number a, number b) noexcept nogil:
    if number is DoubleDouble:
        a = add_unnormalized(a, b)
        return renormalize(a.hi, a.lo)
    else:
        return a + b


cdef inline number multiply(number a, number b) noexcept nogil:
    if number is DoubleDouble:
        a = multiply_unnormalized(a, b)
        return renormalize(a.hi, a.lo)
    else:
        return a * b


cdef inline number multiply_add(number a, number b, number c) noexcept nogil:
    """Return a b + c."""
    if number is DoubleDouble:
        return add(c, multiply_unnormalized(a, b))
    else:
        return muladd(a, b, c)


cdef inline number invert(number a) noexcept nogil:
    """Return 1 / a. In double-double, one Newton step refines the double-precision quotient."""
    cdef vec estimate = splat(1) / to_double(a)
    if number is DoubleDouble:
        a = multiply_unnormalized(a, DoubleDouble(estimate, splat(0)))
        return renormalize(estimate, estimate * ((splat(1) - a.hi) - a.lo))
    else:
        return estimate


cdef inline number select_number(vec mask, number if_true, number if_false) noexcept nogil:
    if number is DoubleDouble:
        return DoubleDouble(
            vector_select(mask, if_true.hi, if_false.hi),
            vector_select(mask, if_true.lo, if_false.lo),
        )
    else:
        return vector_select(mask, if_true, if_false)


cdef inline void accumulate_scalar(double value, double* hi, double* lo) noexcept nogil:
    """Add `value` to the scalar double-double (hi, lo), leaving it unnormalized."""
    cdef DoubleDouble total = two_sum(splat(hi[0]), splat(value))
    hi[0] = get_lane(total.hi, 0)
    lo[0] += get_lane(total.lo, 0)


cdef inline void accumulate_lanes(DoubleDouble value, double* hi, double* lo) noexcept nogil:
    """Add every lane of `value` to the scalar double-double (hi, lo)."""
    cdef DoubleDouble total = DoubleDouble(splat(hi[0]), splat(lo[0]))
    cdef int lane
    for lane in range(LANES):
        total = add(
            total, DoubleDouble(splat(get_lane(value.hi, lane)), splat(get_lane(value.lo, lane)))
        )
    hi[0] = get_lane(total.hi, 0)
    lo[0] = get_lane(total.lo, 0)
