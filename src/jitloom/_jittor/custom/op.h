/* The base of an op class. Its constructor and infer_shape make the outputs; then `run` computes
 * them, or `jit_run` does, compiled for the names that `jit_prepare` defines. `grad` builds a gradient
 * of other ops, which Python records. */

namespace jittor {

/* Collects the definitions, as "«T:float32«DIM=2". */
struct JK {
    std::ostringstream text;
    template <class T> JK& operator<<(const T& part) { text << part; return *this; }
    static int64 hex1(int64 number) { return number; }
    static int64 hex(int64 number) { return number; }
};
#define _CS(text) text

struct NodeFlags {
    enum Flag { _cpu, _cuda, _vary_shape, _manual_set_vnbb, _needed_by_backward };
    void set(Flag, int = 1) {}
};

/* Python holds the Var for as long as `grad` runs. */
struct VarPtr {
    Var* ptr;
    VarPtr(Var* ptr = nullptr) : ptr(ptr) {}
    operator Var*() const { return ptr; }
    Var* operator->() const { return ptr; }
};

#define JITLOOM_NAMES(a, b, c, d) static const NanoString ns_##a(#a), ns_##b(#b), ns_##c(#c), ns_##d(#d);
JITLOOM_NAMES(add, subtract, multiply, divide)
JITLOOM_NAMES(pow, mod, maximum, minimum)
JITLOOM_NAMES(less, less_equal, greater, greater_equal)
JITLOOM_NAMES(equal, not_equal, logical_and, logical_or)
JITLOOM_NAMES(logical_not, negative, abs, sqrt)
JITLOOM_NAMES(exp, log, sin, cos)
JITLOOM_NAMES(tan, sinh, cosh, tanh)
JITLOOM_NAMES(sigmoid, erf, floor, ceil)
JITLOOM_NAMES(round, mean, floor_divide, logical_xor)

struct Op {
    NodeFlags flags;
    vector<std::unique_ptr<Var>> created_outputs;
    JK definitions;

    virtual ~Op() = default;
    virtual const char* name() const { return "op"; }
    virtual void infer_shape() {}
    virtual VarPtr grad(Var* out, Var* dout, Var* v, int v_index) { return nullptr; }
    virtual void jit_prepare(JK&) {}
    virtual void run() { throw std::logic_error("the op has neither run nor jit_run"); }

    Var* create_output(NanoVector shape, NanoString dtype) {
        Var* output = create_output(nullptr, dtype);
        output->set_shape(shape);
        return output;
    }
    Var* create_output(std::nullptr_t, NanoString dtype) {
        created_outputs.emplace_back(new Var);
        created_outputs.back()->ns = dtype;
        return created_outputs.back().get();
    }
    template <class T> void add_jit_define(JK& jk, const char* key, const T& value) {
        jk << "«" << key << ':' << value;
    }
    template <class T> void add_jit_define(const char* key, const T& value) {
        add_jit_define(definitions, key, value);
    }
};

namespace detail {

/* One argument of a constructor. It converts to whatever the parameter is. */
struct Argument {
    enum : int64 { ABSENT, VAR, VARS, INTS, TEXT, TEXTS, FLOAT, INT, BOOL } kind;
    int64 whole;
    double real;
    const char* text;
    const int64* items;

    template <class T> T as() const {
        if constexpr (std::is_same_v<T, Var*>) return (Var*)whole;
        else if constexpr (std::is_same_v<T, vector<Var*>>) return T((Var**)items, (Var**)items + whole);
        else if constexpr (std::is_floating_point_v<T>) return real;
        else if constexpr (std::is_integral_v<T>) return whole;
        else if constexpr (std::is_constructible_v<T, const char*>) return T(text);
        else {
            const vector<int64> all(items, items + whole);
            if constexpr (std::is_same_v<T, NanoVector>) return all;
            else return T(all.begin(), all.end());
        }
    }
};

/* An argument on its way to Python, and the memory that it points to. */
struct Outgoing {
    Argument head{};
    string text;
    vector<int64> items;

    template <class T> Outgoing(const T& value) {
        static_assert(!std::is_same_v<T, unsigned>, "pass axes as a NanoVector, not as a bit mask");
        if constexpr (std::is_same_v<T, Var*>) head = {Argument::VAR, (int64)value};
        else if constexpr (std::is_same_v<T, bool>) head = {Argument::BOOL, value};
        else if constexpr (std::is_integral_v<T>) head = {Argument::INT, (int64)value};
        else if constexpr (std::is_floating_point_v<T>) head = {Argument::FLOAT, 0, value};
        else if constexpr (std::is_same_v<T, NanoString>) head.kind = Argument::TEXT, text = value.text;
        else if constexpr (std::is_same_v<T, string>) head.kind = Argument::TEXT, text = value;
        else if constexpr (std::is_same_v<T, vector<string>>) {
            head.kind = Argument::TEXTS;
            for (const string& each : value) text += each + '\x1f';
        } else {
            for (auto each : value) items.push_back((int64)each);
            head = {std::is_same_v<T, vector<Var*>> ? Argument::VARS : Argument::INTS, (int64)items.size()};
        }
    }
};

typedef Var* (*Maker)(const char* name, int64 count, const Argument* arguments);
static thread_local Maker maker;

/* A constructor is a plain function pointer, so each name gets a function of its own. */
template <class... T> struct Constructors {
    static inline vector<string> names;

    template <size_t slot> static VarPtr make(T... values) {
        if (!maker) throw std::logic_error("an op class may make other ops only in its grad");
        const vector<Outgoing> held{Outgoing(values)...};
        vector<Argument> arguments;
        for (const Outgoing& each : held)
            arguments.push_back({each.head.kind, each.head.whole, each.head.real, each.text.c_str(), each.items.data()});
        if (Var* made = maker(names[slot].c_str(), arguments.size(), arguments.data())) return made;
        throw std::runtime_error("an op could not be made");
    }
    template <size_t... slots> static auto named(const string& name, std::index_sequence<slots...>) {
        const size_t slot = std::find(names.begin(), names.end(), name) - names.begin();
        if (slot == names.size()) names.push_back(name);
        return vector<VarPtr (*)(T...)>{make<slots>...}.at(slot);
    }
};

struct OpInfo {
    string name;
    template <class Result, class... T> auto get_constructor() const {
        return Constructors<T...>::named(name, std::make_index_sequence<12>());
    }
};

/* What op_class.py and the entry points pass each other. */
struct Instance {
    const Argument* arguments;
    Op* op;
    int64 output_count;
    Var* outputs[64];
    char definitions[2048];
    Maker make;
    Var *out, *dout, *v;
    int64 v_index;
    Var* gradient;

    void differentiate() {
        struct Scope { Maker outer = maker; ~Scope() { maker = outer; } } scope;
        maker = make;
        gradient = op->grad(out, dout, v, v_index);
    }

    void describe() {
        op->infer_shape();
        op->jit_prepare(op->definitions);
        const string text = op->definitions.text.str();
        if (op->created_outputs.size() > 64 || text.size() >= sizeof definitions)
            throw std::length_error("an op has at most 64 outputs and 2047 bytes of definitions");
        std::strcpy(definitions, text.c_str());
        for (auto& output : op->created_outputs) outputs[output_count++] = output.get();
    }
};

}  // namespace detail

inline detail::OpInfo get_op_info(const string& name) { return {name}; }

}  // namespace jittor

/* Jittor 1.1 wrote jit_prepare with no parameter. */
#define jit_prepare(...) jit_prepare(jittor::JK& jk)
#define DECLARE_jit_run void jit_prepare() override; void jit_run();
