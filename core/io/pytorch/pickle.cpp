#include "core/io/pytorch/pickle.h"

#include <charconv>
#include <cstring>

#include "base/fail.h"
#include "core/io/bad_file.h"

namespace muster::core::pytorch {
namespace {

constexpr std::uint64_t kLargestPickleBytes = 100'000'000;

/// Named as in Python's pickletools.
enum class Opcode : std::uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kInt = 'I',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kNewObject = 0x81,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kLong4 = 0x8b,
  kShortBinUnicode = 0x8c,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
  kByteArray8 = 0x96,
};

class Unpickler {
 public:
  Unpickler(ByteReader& input, std::deque<Value>& values)
      : input_(input), start_(input.position()), values_(values) {}

  const Value& run() {
    while (true) {
      spend(1);
      opcode_offset_ = input_.position();
      const auto opcode = static_cast<Opcode>(input_.number(1));
      if (opcode == Opcode::kStop) return pop();
      if (!read_scalar(opcode) && !build_container(opcode) && !keep_books(opcode) &&
          !refer_to_python(opcode)) {
        refuse(fmt::format("has the opcode {:#04x}, which no state dict uses",
                           static_cast<int>(opcode)));
      }
    }
  }

 private:
  // Each of these four returns whether the opcode was one of its own.

  bool read_scalar(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case kNone:
        push({});
        break;
      case kNewFalse:
        push_integer(0);
        break;
      case kNewTrue:
        push_integer(1);
        break;
      case kBinInt1:
        push_integer(static_cast<std::int64_t>(input_.number(1)));
        break;
      case kBinInt2:
        push_integer(static_cast<std::int64_t>(input_.number(2)));
        break;
      case kBinInt:
        push_signed(4);
        break;
      case kLong1:
        push_signed(input_.number(1));
        break;
      case kLong4:
        push_signed(input_.number(4));
        break;
      case kInt:
        push_decimal();
        break;
      case kBinFloat:
        push_bytes(Kind::kOpaque, 8);
        break;
      case kShortBinBytes:
        push_bytes(Kind::kOpaque, input_.number(1));
        break;
      case kBinBytes:
        push_bytes(Kind::kOpaque, input_.number(4));
        break;
      case kByteArray8:
        push_bytes(Kind::kOpaque, input_.number(8));
        break;
      case kShortBinString:
      case kShortBinUnicode:
        push_bytes(Kind::kText, input_.number(1));
        break;
      case kBinString:
      case kBinUnicode:
        push_bytes(Kind::kText, input_.number(4));
        break;
      default:
        return false;
    }
    return true;
  }

  bool build_container(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case kEmptyTuple:
      case kEmptyList:
      case kEmptySet:
        push_sequence(0);
        break;
      case kTuple1:
        push_sequence(1);
        break;
      case kTuple2:
        push_sequence(2);
        break;
      case kTuple3:
        push_sequence(3);
        break;
      case kTuple:
      case kFrozenSet:
        push_sequence(pop_mark());
        break;
      case kEmptyDict:
        push({.kind = Kind::kDict});
        break;
      case kAppend:
        add_to(Kind::kSequence, 1);
        break;
      case kAppends:
      case kAddItems:
        add_to(Kind::kSequence, pop_mark());
        break;
      case kSetItem:
        add_to(Kind::kDict, 2);
        break;
      case kSetItems:
        add_to(Kind::kDict, pop_mark());
        break;
      default:
        return false;
    }
    return true;
  }

  bool keep_books(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case kProto:
        check_protocol(input_.number(1));
        break;
      case kFrame:
        input_.skip(8);
        break;
      case kMark:
        marks_.push_back(stack_.size());
        break;
      case kBinPut:
        remember(input_.number(1));
        break;
      case kLongBinPut:
        remember(input_.number(4));
        break;
      case kMemoize:
        remember(memo_.size());
        break;
      case kBinGet:
        recall(input_.number(1));
        break;
      case kLongBinGet:
        recall(input_.number(4));
        break;
      default:
        return false;
    }
    return true;
  }

  bool refer_to_python(Opcode opcode) {
    if (opcode == Opcode::kGlobal) {
      const std::string scope = read_line();
      push_global(scope, read_line());
    } else if (opcode == Opcode::kStackGlobal) {
      const Value& name = expect(Kind::kText, pop());
      push_global(expect(Kind::kText, pop()).text, name.text);
    } else if (opcode == Opcode::kReduce) {
      const Value& arguments = expect(Kind::kSequence, pop());
      push_call(expect(Kind::kGlobal, pop()).global, arguments);
    } else if (opcode == Opcode::kNewObject) {
      pop();
      const Global type = expect(Kind::kGlobal, pop()).global;
      if (type.role != Role::kModule) refuse("makes an object that is no module");
      push({.kind = Kind::kDict, .global = type});
    } else if (opcode == Opcode::kBuild) {
      // An OrderedDict's attributes are `_metadata`, which has only the versions of modules.
      const Value& attributes = pop();
      if (expect(Kind::kDict, top()).global.role == Role::kModule) {
        spend(attributes.items.size());
        top().items = expect(Kind::kDict, attributes).items;
      }
    } else if (opcode == Opcode::kBinPersId) {
      push({.kind = Kind::kExternal, .items = take(1)});
    } else {
      return false;
    }
    return true;
  }

  void push(Value value) { stack_.push_back(&values_.emplace_back(std::move(value))); }
  void push_integer(std::int64_t number) { push({.kind = Kind::kInteger, .number = number}); }
  void push_sequence(std::size_t count) { push({.kind = Kind::kSequence, .items = take(count)}); }
  void push_bytes(Kind kind, std::uint64_t count) {
    push({.kind = kind, .text = std::string(read_bytes(count))});
  }

  void push_signed(std::uint64_t count) {
    if (count > sizeof(std::int64_t)) {
      push_bytes(Kind::kOpaque, count);
      return;
    }
    const std::string_view bytes = read_bytes(count);
    std::int64_t number = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::memcpy(&number, bytes.data(), bytes.size());
    push_integer(number);
  }

  /// Python 2 writes integers above 32 bits like this.
  void push_decimal() {
    const std::string line = read_line();
    std::int64_t number = 0;
    const auto [end, error] = std::from_chars(line.data(), line.data() + line.size(), number);
    if (error != std::errc() || end != line.data() + line.size()) refuse("has a bad number");
    push_integer(number);
  }

  void push_global(const std::string& scope, const std::string& name) {
    push({.kind = Kind::kGlobal, .global = look_up_global(input_.file(), scope + "." + name)});
  }

  void push_call(Global function, const Value& arguments) {
    if (function.role != Role::kOrderedDict) {
      push({.kind = Kind::kCall, .global = function, .items = {&arguments}});
      return;
    }
    // Python 3 adds the items afterwards. Python 2 passes a list of pairs.
    Value dict{.kind = Kind::kDict};
    for (const Value* pairs : arguments.items) {
      spend(1 + pairs->items.size());
      for (const Value* pair : expect(Kind::kSequence, *pairs).items) {
        if (expect(Kind::kSequence, *pair).items.size() != 2) refuse("has a key with no value");
        dict.items.insert(dict.items.end(), pair->items.begin(), pair->items.end());
      }
    }
    push(std::move(dict));
  }

  void add_to(Kind kind, std::size_t count) {
    if (kind == Kind::kDict && count % 2 != 0) refuse("has a key with no value");
    const std::vector<const Value*> items = take(count);
    Value& container = top();
    expect(kind, container);
    container.items.insert(container.items.end(), items.begin(), items.end());
  }

  void require_on_stack(std::size_t count) const {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < count) refuse("lacks a value");
  }

  Value& top() {
    require_on_stack(1);
    return *stack_.back();
  }

  const Value& pop() {
    const Value& value = top();
    stack_.pop_back();
    return value;
  }

  std::vector<const Value*> take(std::size_t count) {
    require_on_stack(count);
    std::vector<const Value*> items(stack_.end() - static_cast<std::ptrdiff_t>(count),
                                    stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  /// Returns how many values lie above the mark.
  std::size_t pop_mark() {
    if (marks_.empty()) refuse("lacks a mark");
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void remember(std::uint64_t slot) {
    if (slot >= kMaxPickleSteps) refuse(fmt::format("uses the memo slot {}", slot));
    if (slot >= memo_.size()) memo_.resize(slot + 1);
    memo_[slot] = &top();
  }

  void recall(std::uint64_t slot) {
    if (slot >= memo_.size() || memo_[slot] == nullptr) refuse("refers to a value that it lacks");
    stack_.push_back(memo_[slot]);
  }

  std::string_view read_bytes(std::uint64_t count) {
    // A count that is past the end of the input gets the reader's own error.
    if (count <= input_.left() && input_.position() - start_ + count > kLargestPickleBytes) {
      refuse_size(kLargestPickleBytes, "bytes");
    }
    return input_.text(count);
  }

  std::string read_line() {
    constexpr std::size_t kLongestLine = 1000;
    std::string line;
    for (char letter = read_bytes(1)[0]; letter != '\n'; letter = read_bytes(1)[0]) {
      if (line.size() == kLongestLine) refuse("has a line with no end");
      line += letter;
    }
    return line;
  }

  void check_protocol(std::uint64_t protocol) const {
    if (protocol < 2 || protocol > 5) {
      fail("{} uses pickle protocol {}, and Muster reads 2 to 5; save it with pickle_protocol=2",
           input_.file().path().string(), protocol);
    }
  }

  const Value& expect(Kind kind, const Value& value) const {
    if (value.kind != kind) refuse("has a value of the wrong kind");
    return value;  // NOLINT(bugprone-return-const-ref-from-parameter): values outlive the reader.
  }

  void spend(std::uint64_t steps) {
    steps_ += steps;
    if (steps_ > kMaxPickleSteps) refuse_size(kMaxPickleSteps, "steps");
  }

  [[noreturn]] void refuse_size(std::uint64_t limit, std::string_view unit) const {
    fail("the pickle in {} has more than {} {}; save only the tensors, or save them in shards",
         input_.file().path().string(), limit, unit);
  }

  [[noreturn]] void refuse(std::string_view fault) const {
    refuse_damaged(input_.file(), fmt::format("at byte {}, its pickle {}", opcode_offset_, fault));
  }

  ByteReader& input_;
  std::uint64_t start_;
  std::uint64_t opcode_offset_ = 0;
  std::uint64_t steps_ = 0;
  std::deque<Value>& values_;
  std::vector<Value*> stack_;
  /// Heights of the stack, which never sinks below the last.
  std::vector<std::size_t> marks_;
  std::vector<Value*> memo_;
};

}  // namespace

Pickle::Pickle(ByteReader& input) : root_(&Unpickler(input, values_).run()) {}

}  // namespace muster::core::pytorch
