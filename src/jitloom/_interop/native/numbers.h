/* A program's Python numbers, with 64-bit integers, and how a run fails. */

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

static _Thread_local struct { jmp_buf exit; jitloom_status status; char text[1280]; } failure;

/* Jumps back to the function of the interface. */
__attribute__((noreturn, format(printf, 2, 3))) static void fail(jitloom_status status, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(failure.text, sizeof failure.text, format, args);
    va_end(args);
    failure.status = status;
    longjmp(failure.exit, 1);
}

static void require(int holds, const char *error) {
    if (!holds) fail(JITLOOM_FAILED, "%s", error);
}

#define TOO_LARGE "OverflowError: a size or a number does not fit in 64 bits."
#define BY_ZERO "ZeroDivisionError: division by zero."
#define DOMAIN_ERROR "ValueError: math domain error."
#define CHECKED(name, builtin)                                       \
    __attribute__((noinline)) static int64_t name(int64_t a, int64_t b) { \
        int64_t result;                                              \
        require(!builtin(a, b, &result), TOO_LARGE);                 \
        return result;                                               \
    }
CHECKED(plus, __builtin_add_overflow)
CHECKED(minus, __builtin_sub_overflow)
CHECKED(times, __builtin_mul_overflow)

/* `real` is set for every kind, and `integer` for all but REAL. */
typedef struct { enum { UNSET, BOOLEAN, INTEGER, REAL } kind; int64_t integer; double real; } number_t;
#define NO_NUMBER ((number_t){UNSET})
static number_t boolean(int x) { return (number_t){BOOLEAN, !!x, !!x}; }
static number_t integer(int64_t x) { return (number_t){INTEGER, x, x}; }
static number_t real(double x) { return (number_t){REAL, 0, x}; }
static int truth(number_t x) { return x.real != 0; }

enum host_op { HOST_OPS };

static number_t whole(double x) {
    require(x == x, "ValueError: cannot convert float NaN to integer.");
    require(x >= -0x1p63 && x < 0x1p63, TOO_LARGE);
    return integer(x);
}

static int64_t floor_quotient(int64_t a, int64_t b) {
    require(b != 0, BY_ZERO);
    return b == -1 ? minus(0, a) : a / b - (a % b != 0 && (a ^ b) < 0);
}

static double real_remainder(double a, double b) {
    require(b != 0, BY_ZERO);
    const double rest = fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

static int64_t power(int64_t base, int64_t exponent) {
    if (exponent < 2) return exponent ? base : 1;
    return times(power(times(base, base), exponent / 2), exponent % 2 ? base : 1);
}

/* Python raises where a function of finite numbers gives none. */
static number_t checked_real(double result, double a, double b) {
    require(!isnan(result) || isnan(a) || isnan(b), DOMAIN_ERROR);
    require(isfinite(result) || !isfinite(a) || !isfinite(b), DOMAIN_ERROR);
    return real(result);
}

static number_t rounded(number_t x, int64_t digits) {
    if (digits < 0) {
        const double unit = pow(10, digits < -308 ? 308 : -digits), count = nearbyint(x.real / unit);
        return x.kind == REAL ? real(count * unit) : whole(count * unit);
    }
    if (x.kind != REAL) return integer(x.integer);
    char text[720];
    snprintf(text, sizeof text, "%.*f", (int)min(digits, 400), x.real);
    return real(strtod(text, 0));
}

static int is_less(number_t a, number_t b) {
    return a.kind == REAL || b.kind == REAL ? a.real < b.real : a.integer < b.integer;
}

static int is_equal(number_t a, number_t b) {
    return a.kind == REAL || b.kind == REAL ? a.real == b.real : a.integer == b.integer;
}

static int64_t range_length(int count, const number_t *x) {
    const int64_t start = count > 1 ? x[0].integer : 0, stop = x[count > 1].integer, step = count > 2 ? x[2].integer : 1;
    require(step != 0, "ValueError: the step of a range must not be zero.");
    return index_maximum(minus(0, floor_quotient(minus(start, stop), step)), 0);
}

/* As `slice.indices` gives it. `x` has the extent, the start, the stop and the step. */
static int64_t slice_bound(int is_stop, const number_t *x) {
    const int64_t extent = x[0].integer, step = x[3].kind ? x[3].integer : 1, bound = x[1 + is_stop].integer;
    require(step != 0, "ValueError: slice step cannot be zero.");
    const int64_t low = -(step < 0), high = extent + low;
    if (!x[1 + is_stop].kind) return is_stop == (step > 0) ? high : low;
    return bound < 0 ? index_maximum(bound + extent, low) : min(bound, high);
}

/* One of FUNCTIONS in _capture/program/numbers.py. */
static number_t calculate(enum host_op op, int count, const number_t *x) {
    number_t a = x[0], b = x[count > 1];
    const int is_real = a.kind == REAL || b.kind == REAL;
    const int64_t i = a.integer, j = b.integer;
    const double p = a.real, q = b.real;
    const int bits_kind = a.kind == BOOLEAN && b.kind == BOOLEAN ? BOOLEAN : INTEGER;
    switch (op) {
    case OP_add: return is_real ? real(p + q) : integer(plus(i, j));
    case OP_sub: return is_real ? real(p - q) : integer(minus(i, j));
    case OP_mul: return is_real ? real(p * q) : integer(times(i, j));
    case OP_truediv: return require(q != 0, BY_ZERO), real(p / q);
    case OP_floordiv:
        if (!is_real) return integer(floor_quotient(i, j));
        return real(copysign(nearbyint((p - fmod(p, q)) / q - (real_remainder(p, q) != fmod(p, q))), p / q));
    case OP_mod: return is_real ? real(real_remainder(p, q)) : integer(i - floor_quotient(i, j) * j);
    case OP_pow: return is_real || j < 0 ? checked_real(pow(p, q), p, q) : integer(power(i, j));
    case OP_lshift: return require(j >= 0, DOMAIN_ERROR), integer(i ? times(i, power(2, j)) : 0);
    case OP_rshift: return require(j >= 0, DOMAIN_ERROR), integer(i >> min(j, 63));
    case OP_and: return a = integer(i & j), a.kind = bits_kind, a;
    case OP_or: return a = integer(i | j), a.kind = bits_kind, a;
    case OP_xor: return a = integer(i ^ j), a.kind = bits_kind, a;
    case OP_lt: return boolean(is_less(a, b));
    case OP_le: return boolean(is_less(a, b) || is_equal(a, b));
    case OP_gt: return boolean(is_less(b, a));
    case OP_ge: return boolean(is_less(b, a) || is_equal(a, b));
    case OP_eq: return boolean(is_equal(a, b));
    case OP_ne: return boolean(!is_equal(a, b));
    case OP_same: return boolean(a.kind == b.kind && (p != p ? q != q : is_equal(a, b) && !signbit(p) == !signbit(q)));
    case OP_neg: return is_real ? real(-p) : integer(minus(0, i));
    case OP_abs: return is_real ? real(fabs(p)) : integer(i < 0 ? minus(0, i) : i);
    case OP_invert: return integer(~i);
    case OP_not: return boolean(!truth(a));
    case OP_bool: return boolean(truth(a));
    case OP_both: return boolean(truth(a) && truth(b));
    case OP_float: return real(p);
    case OP_int: case OP_trunc: return is_real ? whole(trunc(p)) : integer(i);
    case OP_floor: return is_real ? whole(floor(p)) : integer(i);
    case OP_ceil: return is_real ? whole(ceil(p)) : integer(i);
    case OP_round:
        if (count > 1 && b.kind) return rounded(a, j);
        return is_real ? whole(nearbyint(p)) : integer(i);
    case OP_log:
        a = checked_real(log(p), p, p), b = checked_real(log(q), q, q);
        return count > 1 ? calculate(OP_truediv, 2, (number_t[]){a, b}) : a;
#define OF_LIBM(name) case OP_##name: return checked_real(name(p), p, p);
    OF_LIBM(sqrt) OF_LIBM(exp) OF_LIBM(log2) OF_LIBM(log10) OF_LIBM(log1p)
    OF_LIBM(sin) OF_LIBM(cos) OF_LIBM(tan) OF_LIBM(tanh) OF_LIBM(fabs)
    case OP_isnan: return boolean(isnan(p));
    case OP_isinf: return boolean(isinf(p));
    case OP_isfinite: return boolean(isfinite(p));
    case OP_min: case OP_max:
        for (int n = 1; n < count; n++) a = (op == OP_min ? is_less(x[n], a) : is_less(a, x[n])) ? x[n] : a;
        return a;
    case OP_choose: return require(i >= 0 && i < count - 1, "IndexError: a choice is out of range."), x[1 + i];
    case OP_range_length: return integer(range_length(count, x));
    case OP_slice_start: case OP_slice_stop: return integer(slice_bound(op == OP_slice_stop, x));
    }
    fail(JITLOOM_FAILED, "The library lacks one of Python's functions.");
}
