/* What custom code sees on the host. frame.py mirrors the layouts of Var and Frame. */

#include <algorithm>
#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <limits>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#define JITLOOM_ENTRY extern "C" __attribute__((visibility("default"))) int

namespace jittor {

using std::move;
using std::pair;
using std::string;
using std::vector;

/* A dtype, or any other short name. */
struct NanoString {
    char text[32];
    NanoString(const char* name = "void") { std::snprintf(text, sizeof text, "%s", name); }
    const char* to_cstring() const { return text; }
    bool is_float() const { return std::strstr(text, "float"); }
    bool is_int() const { return std::strstr(text, "int"); }
    bool is_bool() const { return !std::strcmp(text, "bool"); }
    int dsize() const { return is_bool() ? 1 : std::atoi(text + std::strcspn(text, "1368")) / 8; }
    bool operator==(const NanoString& other) const { return !std::strcmp(text, other.text); }
    bool operator!=(const NanoString& other) const { return !(*this == other); }
};

static const NanoString ns_void, ns_bool("bool"), ns_int8("int8"), ns_int16("int16"),
    ns_int32("int32"), ns_int64("int64"), ns_uint8("uint8"), ns_uint16("uint16"),
    ns_uint32("uint32"), ns_uint64("uint64"), ns_float16("float16"), ns_bfloat16("bfloat16"),
    ns_float32("float32"), ns_float64("float64");

/* A shape. */
struct NanoVector {
    int64 rank = 0, extents[16] = {};
    NanoVector() = default;
    template <class... T, class = std::enable_if_t<(std::is_arithmetic_v<T> && ...)>>
    NanoVector(T... all) { (push_back(all), ...); }
    template <class T> NanoVector(const vector<T>& all) { for (T extent : all) push_back(extent); }
    void push_back(int64 extent) {
        if (rank == 16) throw std::length_error("a shape has at most 16 axes");
        extents[rank++] = extent;
    }
    int size() const { return rank; }
    int64 operator[](int axis) const {
        if (axis < -rank || axis >= rank) throw std::out_of_range("a shape has no such axis");
        return extents[axis < 0 ? axis + rank : axis];
    }
    const int64* begin() const { return extents; }
    const int64* end() const { return extents + rank; }
    bool operator==(const NanoVector& b) const { return std::equal(begin(), end(), b.begin(), b.end()); }
    bool operator!=(const NanoVector& b) const { return !(*this == b); }
};

inline std::ostream& operator<<(std::ostream& stream, const NanoString& name) { return stream << name.text; }
inline std::ostream& operator<<(std::ostream& stream, const NanoVector& shape) {
    stream << '[';
    for (int axis = 0; axis < shape.rank; axis++) stream << (axis ? "," : "") << shape[axis];
    return stream << ']';
}

/* A row-major array: `num` elements in `size` bytes. */
struct Var {
    void* mem_ptr = nullptr;
    int64 num = 0, size = 0, capacity = 0;
    int64 is_shaped = 0;
    NanoVector shape;
    NanoString ns;

    template <class T> T* ptr() const { return (T*)mem_ptr; }
    NanoString dtype() const { return ns; }
    int dsize() const { return ns.dsize(); }
    void set_shape(NanoVector wanted) {
        int64 count = 1;
        for (int64 extent : wanted) count *= std::abs(extent);
        if (mem_ptr && count > capacity) {
            std::ostringstream text;
            text << "set_shape got " << wanted << ", but the output has room for " << capacity << " elements";
            throw std::length_error(text.str());
        }
        is_shaped = std::all_of(wanted.begin(), wanted.end(), [](int64 n) { return n >= 0; });
        shape = wanted, num = count, size = count * dsize();
    }
};

/* The numbers that were passed as `data`. */
struct Data {
    int64 length;
    const char* const* keys;
    const double* values;
    int64 find(const string& key) const { return std::find(keys, keys + length, key) - keys; }
    int count(const string& key) const { return find(key) < length; }
    double operator[](const string& key) const {
        if (!count(key)) throw std::out_of_range("data has no key \"" + key + "\"");
        return values[find(key)];
    }
    double at(const string& key) const { return (*this)[key]; }
};

namespace detail {

struct Frame {
    Var* vars;
    Data data;
    void* context;
    char error[2048];
};

/* An exception must not unwind into Python, so its text is left in the frame. */
template <class Work> int guarded(Frame* frame, Work work) {
    int failed = 1;
    try {
        work();
        failed = 0;
    } catch (const std::exception& error) {
        std::snprintf(frame->error, sizeof frame->error, "%s", error.what());
    } catch (...) {
        std::snprintf(frame->error, sizeof frame->error, "an exception that is no std::exception");
    }
    std::fflush(stdout);
    return failed;
}

struct Message {
    std::ostringstream text;
    Message(const char* file, int line) { text << file << ':' << line << ':'; }
    template <class T> Message& operator<<(const T& part) { text << ' ' << part; return *this; }
    template <class T> Message& operator>>(const T& part) { text << part; return *this; }
};
struct Raise { void operator&(const Message& m) { throw std::runtime_error(m.text.str()); } };
struct Print { void operator&(const Message& m) { std::cerr << m.text.str() << std::endl; } };

}  // namespace detail
}  // namespace jittor

#define LOGf jittor::detail::Raise() & jittor::detail::Message(__FILE__, __LINE__)
#define LOGi jittor::detail::Print() & jittor::detail::Message(__FILE__, __LINE__)
#define LOGw LOGi
#define LOGe LOGi
#define LOGir LOGi
#define CHECK(...) if (__VA_ARGS__) {} else LOGf << "check failed:" << #__VA_ARGS__
#define CHECKop(a, op, b) CHECK((a) op (b)) << "with" << (a) << "and" << (b)
#define ASSERT CHECK
#define ASSERTop CHECKop
