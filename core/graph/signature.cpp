#include "core/graph/signature.h"

#include <fmt/ostream.h>
#include <fmt/ranges.h>

#include <ranges>
#include <set>

#include "base/fail.h"
#include "base/json_limits.h"
#include "core/text.h"

namespace muster::core::graph {
namespace {

using c10::IValue;

constexpr const char* kExportDynamic = "export the model with that size in dynamic_shapes";

/// For JSON inside a string, which the survey of the file has not seen.
Json parse_inner(const Json& text) {
  if (const auto excess = json_excess(read_string(text), {.values = 1'000'000, .depth = 64})) {
    fail("its signature {}", *excess);
  }
  return Json::parse(read_string(text));
}

/// A class of the model's own, such as the outputs of Transformers, is a dict if it names its
/// parts.
Nesting read_nesting(const Json& json) {
  if (json.at("type").is_null()) return {};
  const std::string& type = read_string(json.at("type"));
  Nesting nesting{type == "builtins.list" ? Nesting::Kind::kList : Nesting::Kind::kTuple};
  for (const Json& child : read_array(json.at("children_spec"))) {
    nesting.children.push_back(read_nesting(child));
  }
  const Json& context = json.at("context");
  if (!context.is_string() || !read_string(context).starts_with('[')) return nesting;
  Json keys = parse_inner(context);
  // A dataclass lists the fields that it has, and then those that are None.
  if (!keys.empty() && keys.front().is_array()) keys = Json(keys.front());
  if (keys.size() != nesting.children.size()) return nesting;
  nesting.kind = Nesting::Kind::kDict;
  for (const Json& key : keys) {
    nesting.keys.push_back(key.is_string() ? read_string(key) : key.dump());
  }
  return nesting;
}

Expression read_size(const Json& json) {
  const auto [field, inner] = read_union(json);
  if (field == "as_int") return Expression::constant(read_integer(inner));
  return Expression::parse(read_string(inner.at("expr_str")));
}

std::string key_text(const IValue& key) {
  return key.isString() ? key.toStringRef() : fmt::to_string(fmt::streamed(key));
}

bool is_same_constant(const IValue& given, const IValue& baked) {
  if (given.isScalar() && baked.isScalar()) {
    return given.toScalar().toComplexDouble() == baked.toScalar().toComplexDouble();
  }
  return given.tagKind() == baked.tagKind() && given == baked;
}

}  // namespace

std::size_t Nesting::leaves() const {
  std::size_t count = kind == Kind::kLeaf ? 1 : 0;
  for (const Nesting& child : children) count += child.leaves();
  return count;
}

IValue Nesting::nest(std::span<const IValue>& values) const {
  if (kind == Kind::kLeaf) return std::exchange(values, values.subspan(1)).front();
  std::vector<IValue> parts;
  parts.reserve(children.size());
  for (const Nesting& child : children) parts.push_back(child.nest(values));
  if (kind == Kind::kTuple) return c10::ivalue::Tuple::create(std::move(parts));
  if (kind == Kind::kList) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (IValue& part : parts) list.push_back(std::move(part));
    return list;
  }
  c10::impl::GenericDict dict(c10::StringType::get(), c10::AnyType::get());
  for (std::size_t i = 0; i < parts.size(); ++i) dict.insert(keys[i], std::move(parts[i]));
  return dict;
}

Signature::Signature(const Json& program, const std::vector<const Json*>& inputs,
                     std::size_t outputs) {
  const Json& module = program.at("graph_module");
  const Json& call = module.at("module_call_graph").at(0).at("signature");
  const Nesting both = read_nesting(parse_inner(call.at("in_spec")).at(1));
  result_ = read_nesting(parse_inner(call.at("out_spec")).at(1));
  if (both.children.size() != 2 || both.children[1].kind != Nesting::Kind::kDict ||
      both.children[0].kind == Nesting::Kind::kLeaf || both.leaves() != inputs.size() ||
      result_.leaves() != outputs) {
    fail("its signature does not fit its graph");
  }

  const std::vector<Nesting>& positional = both.children[0].children;
  arguments_ = both.children[1];
  arguments_.children.insert(arguments_.children.begin(), positional.begin(), positional.end());
  for (std::size_t i = 0; i < positional.size(); ++i) {
    arguments_.keys.insert(arguments_.keys.begin() + static_cast<std::ptrdiff_t>(i),
                           read_string(call.at("forward_arg_names").at(i)));
  }
  for (std::size_t i = 0; i < arguments_.keys.size(); ++i) {
    const std::string& name = arguments_.keys[i];
    std::vector sources = {fmt::format("L['{}']", name), fmt::format("L['kwargs']['{}']", name)};
    // The elements of `*args` are called `args_0` and so on.
    if (const std::size_t last = name.rfind('_'); last != std::string::npos) {
      sources.push_back(fmt::format("L['{}'][{}]", name.substr(0, last), name.substr(last + 1)));
    }
    name_inputs(arguments_.children[i], name, sources);
  }

  const Json& graph = module.at("graph");
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    Input& input = inputs_[i];
    input.sources.push_back(fmt::format("L['flat_args'][{}]", i));
    const auto [field, inner] = read_union(*inputs[i]);
    if (field == "as_tensor") {
      const Json& meta = graph.at("tensor_values").at(read_string(inner.at("name")));
      input.tensor = read_tensor_info(meta);
      for (const Json& size : read_array(meta.at("sizes"))) input.sizes.push_back(read_size(size));
    } else if (field == "as_sym_int") {
      input.sizes = {read_size(graph.at("sym_int_values").at(read_string(inner.at("as_name"))))};
    } else if (input.constant = read_constant(field, inner); !input.constant) {
      fail("its input '{:.200}' is neither a tensor nor a constant", input.name);
    }
  }
  for (const auto& [symbol, range] :
       program.at("range_constraints").get_ref<const Json::object_t&>()) {
    const Json& lowest = range.at("min_val");
    const Json& highest = range.at("max_val");
    // The export assumes that a dynamic size is 2 or more, and PyTorch lets 0 and 1 pass.
    ranges_[symbol] = {
        lowest.is_null() || read_integer(lowest) <= 2 ? INT64_MIN : read_integer(lowest),
        highest.is_null() ? INT64_MAX : read_integer(highest)};
  }
  for (const Json& guard : program.value("guards_code", Json::array_t())) {
    guards_.emplace_back(read_string(guard), Expression::parse(read_string(guard)));
  }
}

void Signature::name_inputs(const Nesting& nesting, const std::string& name,
                            const std::vector<std::string>& sources) {
  constexpr std::size_t kLongestName = 1000;
  if (name.size() > kLongestName) fail("an input's name is over {} bytes long", kLongestName);
  if (nesting.kind == Nesting::Kind::kLeaf) inputs_.push_back({name, sources});
  for (std::size_t i = 0; i < nesting.children.size(); ++i) {
    const bool has_keys = nesting.kind == Nesting::Kind::kDict;
    const std::string key = has_keys ? nesting.keys[i] : std::to_string(i);
    std::vector<std::string> below = sources;
    for (std::string& source : below) source += has_keys ? "['" + key + "']" : "[" + key + "]";
    name_inputs(nesting.children[i], fmt::format("{}.{}", name, key), below);
  }
}

std::vector<ExportedInput> Signature::tensor_inputs() const {
  std::vector<ExportedInput> tensors;
  for (const Input& input : inputs_) {
    if (input.tensor) tensors.push_back({input.name, input.tensor->dtype, input.tensor->sizes});
  }
  return tensors;
}

std::vector<IValue> Signature::flatten(const std::vector<IValue>& arguments,
                                       const Keywords& keywords) const {
  const std::vector<std::string>& names = arguments_.keys;
  if (arguments.size() > names.size()) {
    fail("the model is given {} arguments, but takes {}", arguments.size(), names);
  }
  for (const std::string& name : std::views::keys(keywords)) {
    if (std::count(names.begin() + std::ssize(arguments), names.end(), name) > 0) continue;
    fail("the model is given '{}' twice, or has no such argument; it takes {}", name, names);
  }
  Given given;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const auto keyword = keywords.find(names[i]);
    const IValue* value = keyword != keywords.end() ? &keyword->second : nullptr;
    flatten(arguments_.children[i], i < arguments.size() ? &arguments[i] : value, names[i], given);
  }
  return checked(given);
}

void Signature::flatten(const Nesting& nesting, const IValue* value, const std::string& name,
                        Given& given) const {
  if (value == nullptr || nesting.kind == Nesting::Kind::kLeaf) {
    given.resize(given.size() + nesting.leaves(),
                 value != nullptr ? std::optional(*value) : std::nullopt);
    return;
  }
  std::vector<IValue> parts;
  if (value->isTuple()) parts = value->toTupleRef().elements().vec();
  if (value->isList()) parts = value->toListRef().vec();
  if (value->isGenericDict() && value->toGenericDict().size() == nesting.keys.size()) {
    for (const std::string& key : nesting.keys) {
      for (const auto& entry : value->toGenericDict()) {
        if (key_text(entry.key()) == key) parts.push_back(entry.value());
      }
    }
  }
  if (parts.size() != nesting.children.size()) {
    fail("the model's input '{}' must be {}, as when it was exported", name,
         nesting.kind == Nesting::Kind::kDict
             ? fmt::format("a dict with the keys {}", nesting.keys)
             : fmt::format("a list or a tuple of {}", nesting.children.size()));
  }
  for (std::size_t i = 0; i < parts.size(); ++i) {
    flatten(nesting.children[i], &parts[i],
            name + "." + (nesting.keys.empty() ? std::to_string(i) : nesting.keys[i]), given);
  }
}

std::vector<IValue> Signature::flatten(const TensorMap& batch) const {
  Given given;
  for (const std::string& name : std::views::keys(batch)) {
    if (std::ranges::count(inputs_, name, &Input::name) > 0) continue;
    std::vector<std::string> names;
    for (const ExportedInput& input : tensor_inputs()) names.push_back(input.name);
    fail("the model has no input '{}'; it takes {}", name, names);
  }
  for (const Input& input : inputs_) {
    const auto found = batch.find(input.name);
    given.emplace_back();
    if (found != batch.end()) {
      given.back() = input.tensor ? found->second : IValue(found->second.item());
    }
  }
  return checked(given);
}

std::vector<IValue> Signature::checked(const Given& given) const {
  struct Size {
    const Input* input;
    std::size_t dim;
    std::int64_t size;
  };
  std::vector<IValue> values;
  std::vector<Size> sizes;
  Expression::Variables known;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const Input& input = inputs_[i];
    if (!given[i] && !input.constant) fail("the model is not given its input '{}'", input.name);
    const IValue& value = values.emplace_back(given[i] ? *given[i] : *input.constant);
    if (input.constant) {
      if (!given[i] || is_same_constant(value, *input.constant)) continue;
      fail("the model was exported with {} = {}, which is baked in; give that, or export it again",
           input.name, fmt::streamed(*input.constant));
    }
    if (input.tensor ? !value.isTensor() || !value.toTensor().defined() : !value.isInt()) {
      fail("the model's input '{}' must be {}", input.name, input.tensor ? "a tensor" : "an int");
    }
    const std::vector<std::int64_t> own =
        input.tensor ? value.toTensor().sizes().vec() : std::vector{value.toInt()};
    if (input.tensor) {
      const at::ScalarType dtype = value.toTensor().scalar_type();
      // A floating-point input may follow the model to another type.
      const bool fits = dtype == input.tensor->dtype ||
                        (at::isFloatingType(dtype) && at::isFloatingType(input.tensor->dtype));
      if (!fits || own.size() != input.sizes.size()) {
        fail("the model's input '{}' is {} {}, but was exported as {} with {} dimensions",
             input.name, dtype_text(dtype), shape_text(own), dtype_text(input.tensor->dtype),
             input.sizes.size());
      }
    }
    for (std::size_t dim = 0; dim < own.size(); ++dim) {
      sizes.push_back({&input, dim, own[dim]});
      for (const std::string& source : input.sources) {
        known[input.tensor ? fmt::format("{}.size()[{}]", source, dim) : source] = own[dim];
      }
    }
  }
  const std::scoped_lock lock(mutex_);
  if (known == last_admitted_) return values;
  Expression::Variables of_inputs = known;
  // A plain symbol takes its value before a size that is computed from it is looked at.
  std::ranges::stable_partition(
      sizes, [](const Size& one) { return one.input->sizes[one.dim].is_variable(); });
  for (const auto& [input, dim, size] : sizes) check_size(*input, dim, size, known);
  // Those on strides have no value here, and need none: each operator looks at its own operands.
  for (const auto& [text, guard] : guards_) {
    if (is_true(guard.evaluate(known).value_or(true))) continue;
    std::set<std::string> facts;
    for (const std::string& name : guard.variables()) {
      if (known.contains(name)) facts.insert(fmt::format("{} is {}", name, known.at(name).toInt()));
    }
    fail(
        "the inputs break the export's guard {:.300}, as {}; export the model with such an example",
        text, fmt::join(facts, ", "));
  }
  last_admitted_ = std::move(of_inputs);
  return values;
}

void Signature::check_size(const Input& input, std::size_t dim, std::int64_t size,
                           Expression::Variables& known) const {
  const auto refuse = [&](const std::string& rule) {
    fail("the model's input '{}' has the size {} in dimension {}, but {}", input.name, size, dim,
         rule);
  };
  const Expression& formula = input.sizes[dim];
  const std::vector<std::string> symbols = formula.variables();
  if (const auto wanted = formula.evaluate(known)) {
    if (is_same_constant(size, *wanted)) return;
    refuse(symbols.empty()
               ? fmt::format("was exported with {}; {}", fmt::streamed(*wanted), kExportDynamic)
               : fmt::format("the export ties that to another size, and so asks for {}",
                             fmt::streamed(*wanted)));
  }
  if (symbols.size() != 1) return;
  // A derived size is `step * symbol + start`.
  const auto at = [&](std::int64_t symbol) {
    return formula.evaluate({{symbols.front(), symbol}})->toScalar().toDouble();
  };
  const double step = at(2) - at(1);
  const double start = at(1) - step;
  if (step <= 0 || at(3) != (3 * step) + start) return;
  const double solution = (static_cast<double>(size) - start) / step;
  if (solution != std::floor(solution)) refuse(fmt::format("must be {} * n + {}", step, start));
  known[symbols.front()] = c10::Scalar(solution).toLong();
  const auto range = ranges_.find(symbols.front());
  if (range == ranges_.end()) return;
  const auto [lowest, highest] = range->second;
  const bool is_small = solution < static_cast<double>(lowest);
  if (!is_small && solution <= static_cast<double>(highest)) return;
  refuse(fmt::format("was exported for {} {}; export it with a wider range",
                     is_small ? "at least" : "at most", at(is_small ? lowest : highest)));
}

}  // namespace muster::core::graph
