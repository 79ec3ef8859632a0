/* The base of an op class. Its constructor and infer_shape make the outputs; then `run` computes
 * them, or `jit_run` does, compiled for the names that `jit_prepare` defines. */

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

struct Op {
    NodeFlags flags;
    vector<std::unique_ptr<Var>> created_outputs;
    JK definitions;

    virtual ~Op() = default;
    virtual const char* name() const { return "op"; }
    virtual void infer_shape() {}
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

/* One argument of the constructor. It converts to whatever the parameter is. */
struct Argument {
    int64 is_given, whole;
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

/* What op_class.py and the entry points pass each other. */
struct Instance {
    const Argument* arguments;
    Op* op;
    int64 output_count;
    Var* outputs[64];
    char definitions[2048];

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
}  // namespace jittor

/* Jittor 1.1 wrote jit_prepare with no parameter. */
#define jit_prepare(...) jit_prepare(jittor::JK& jk)
#define DECLARE_jit_run void jit_prepare() override; void jit_run();
