#include "pickle.hpp"

#include <bit>
#include <unordered_map>

#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

using NodeKind = PickleNode::Kind;
using Nodes = std::vector<PickleNode*>;

// Named as in Python's pickletools.
enum class Opcode : std::uint8_t {
  none = 'N',
  newtrue = 0x88,
  newfalse = 0x89,
  binint1 = 'K',
  binint2 = 'M',
  binint = 'J',
  long1 = 0x8a,
  long4 = 0x8b,
  binfloat = 'G',
  short_binstring = 'U',
  short_binbytes = 'C',
  short_binunicode = 0x8c,
  binstring = 'T',
  binbytes = 'B',
  binunicode = 'X',
  binunicode8 = 0x8d,
  binbytes8 = 0x8e,
  bytearray8 = 0x96,
  empty_tuple = ')',
  empty_list = ']',
  empty_set = 0x8f,
  empty_dict = '}',
  tuple = 't',
  list = 'l',
  frozenset = 0x91,
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  append = 'a',
  appends = 'e',
  additems = 0x90,
  setitem = 's',
  setitems = 'u',
  global = 'c',
  stack_global = 0x93,
  reduce = 'R',
  newobj = 0x81,
  newobj_ex = 0x92,
  build = 'b',
  binpersid = 'Q',
  proto = 0x80,
  frame = 0x95,
  mark = '(',
  pop = '0',
  pop_mark = '1',
  dup = '2',
  binput = 'q',
  long_binput = 'r',
  memoize = 0x94,
  binget = 'h',
  long_binget = 'j',
  stop = '.',
};

class PickleMachine {
 public:
  explicit PickleMachine(Bytes& bytes) : bytes_(bytes) {}

  Pickle run() && {
    for (Opcode code = opcode(); code != Opcode::stop; code = opcode()) {
      if (!read_scalar(code) && !build_container(code) && !build_object(code) &&
          !manage_stack(code)) {
        throw InputError("its pickle has the unsupported opcode {:#04x} at byte {}",
                         static_cast<int>(code), position_ - 1);
      }
    }
    pickle_.root = pop();
    bytes_ = bytes_.from(position_, "the pickle");
    return std::move(pickle_);
  }

 private:
  bool read_scalar(Opcode code) {
    switch (code) {
      case Opcode::none:
        push(NodeKind::other);
        break;
      case Opcode::newtrue:
        push(NodeKind::integer)->integer = 1;
        break;
      case Opcode::newfalse:
        push(NodeKind::integer);
        break;
      case Opcode::binint1:
        push_integer(number(1));
        break;
      case Opcode::binint2:
        push_integer(number(2));
        break;
      case Opcode::binint:
        push_signed(4);
        break;
      case Opcode::long1:
        push_signed(number(1));
        break;
      case Opcode::long4:
        push_signed(number(4));
        break;
      case Opcode::binfloat:
        push(NodeKind::real)->text =
            fmt::format("{}", std::bit_cast<double>(__builtin_bswap64(number(8))));
        break;
      case Opcode::short_binstring:
      case Opcode::short_binbytes:
      case Opcode::short_binunicode:
        push_text(1);
        break;
      case Opcode::binstring:
      case Opcode::binbytes:
      case Opcode::binunicode:
        push_text(4);
        break;
      case Opcode::binunicode8:
      case Opcode::binbytes8:
      case Opcode::bytearray8:
        push_text(8);
        break;
      default:
        return false;
    }
    return true;
  }

  bool build_container(Opcode code) {
    switch (code) {
      case Opcode::empty_tuple:
      case Opcode::empty_list:
      case Opcode::empty_set:
        push(NodeKind::sequence);
        break;
      case Opcode::empty_dict:
        push(NodeKind::dict)->keyed = true;
        break;
      case Opcode::tuple:
      case Opcode::list:
      case Opcode::frozenset:
        push_sequence(pop_to_mark());
        break;
      case Opcode::tuple1:
      case Opcode::tuple2:
      case Opcode::tuple3:
        push_sequence(pop_many(static_cast<std::size_t>(code) -
                               static_cast<std::size_t>(Opcode::tuple1) + 1));
        break;
      case Opcode::append:
        extend(pop_many(1), false);
        break;
      case Opcode::appends:
      case Opcode::additems:
        extend(pop_to_mark(), false);
        break;
      case Opcode::setitem:
        extend(pop_many(2), true);
        break;
      case Opcode::setitems:
        extend(pop_to_mark(), true);
        break;
      default:
        return false;
    }
    return true;
  }

  bool build_object(Opcode code) {
    switch (code) {
      case Opcode::global: {
        const std::string module = line();
        push_global(module, line());
        break;
      }
      case Opcode::stack_global: {
        const Nodes names = pop_many(2);
        push_global(names[0]->text, names[1]->text);
        break;
      }
      case Opcode::reduce:
      case Opcode::newobj:
      case Opcode::newobj_ex: {
        const Nodes parts = pop_many(code == Opcode::newobj_ex ? 3 : 2);
        PickleNode* call = push(NodeKind::call);
        call->callee = parts[0];
        call->arguments = parts[1];
        break;
      }
      case Opcode::build: {
        PickleNode* state = pop();
        top()->state = state;
        break;
      }
      case Opcode::binpersid: {
        PickleNode* id = pop();
        push(NodeKind::persistent)->arguments = id;
        break;
      }
      default:
        return false;
    }
    return true;
  }

  bool manage_stack(Opcode code) {
    switch (code) {
      case Opcode::proto:
        number(1);
        break;
      case Opcode::frame:
        number(8);
        break;
      case Opcode::mark:
        marks_.push_back(stack_.size());
        break;
      case Opcode::pop:
        pop();
        break;
      case Opcode::pop_mark:
        pop_to_mark();
        break;
      case Opcode::dup:
        stack_.push_back(top());
        break;
      case Opcode::binput:
        remember(number(1));
        break;
      case Opcode::long_binput:
        remember(number(4));
        break;
      case Opcode::memoize:
        remember(memo_.size());
        break;
      case Opcode::binget:
        recall(number(1));
        break;
      case Opcode::long_binget:
        recall(number(4));
        break;
      default:
        return false;
    }
    return true;
  }

  [[noreturn]] void damaged() const {
    throw InputError("its pickle is damaged at byte {}", position_);
  }

  Bytes take(std::uint64_t length) {
    Bytes taken = bytes_.part(position_, static_cast<Index>(length), "the pickle");
    position_ += taken.size;
    return taken;
  }
  std::uint64_t number(std::uint64_t length) {
    return take(length).little_endian(0, static_cast<Index>(length), "the pickle");
  }
  Opcode opcode() {
    // The data of arrays is not copied, and so does not count.
    if (++work_ > kMaxHeaderBytes) throw InputError("its pickle is too long; the limit is 100 MB");
    return static_cast<Opcode>(number(1));
  }

  std::string line() {
    const auto end = bytes_.text().find('\n', static_cast<std::size_t>(position_));
    if (end == std::string_view::npos) damaged();
    std::string text(take(end - static_cast<std::size_t>(position_)).text());
    ++position_;
    return text;
  }

  PickleNode* push(NodeKind kind) {
    constexpr std::size_t kMostNodes = 8'000'000;  // about a gigabyte
    if (pickle_.nodes.size() == kMostNodes)
      throw InputError("its pickle holds too many objects; the limit is {}", kMostNodes);
    stack_.push_back(&pickle_.nodes.emplace_back());
    stack_.back()->kind = kind;
    return stack_.back();
  }
  void push_integer(std::uint64_t bits) {
    push(NodeKind::integer)->integer = static_cast<Index>(bits);
  }
  void push_signed(std::uint64_t length) {
    if (length == 0 || length > 8) {
      take(length);
      push(length == 0 ? NodeKind::integer : NodeKind::other);
      return;
    }
    const auto unused = 64 - (8 * length);
    const Index value = static_cast<Index>(number(length) << unused) >> unused;
    push(NodeKind::integer)->integer = value;
  }
  void push_text(std::uint64_t length_bytes) {
    constexpr std::size_t kLongestText = 4097;
    PickleNode* node = push(NodeKind::text);
    node->bytes = take(number(length_bytes));
    node->text = node->bytes.text().substr(0, kLongestText);
    work_ += std::ssize(node->text);
  }
  void push_global(const std::string& module, const std::string& name) {
    push(NodeKind::global)->text = fmt::format("{:.200}.{:.200}", module, name);
  }
  void push_sequence(Nodes items) { push(NodeKind::sequence)->items = std::move(items); }

  void extend(const Nodes& items, bool keyed) {
    PickleNode* container = top();
    if ((keyed && items.size() % 2 != 0) ||
        (!container->items.empty() && container->keyed != keyed) ||
        (container->kind == NodeKind::dict && !keyed)) {
      damaged();
    }
    container->keyed = keyed;
    container->items.insert(container->items.end(), items.begin(), items.end());
  }

  PickleNode* top() const {
    if (stack_.empty()) damaged();
    return stack_.back();
  }
  PickleNode* pop() { return pop_many(1).front(); }
  Nodes pop_many(std::size_t count) {
    if (count > stack_.size()) damaged();
    Nodes items(stack_.end() - static_cast<Index>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }
  Nodes pop_to_mark() {
    if (marks_.empty()) damaged();
    const std::size_t mark = marks_.back();
    marks_.pop_back();
    return pop_many(stack_.size() - mark);
  }
  void remember(std::uint64_t key) { memo_[key] = top(); }
  void recall(std::uint64_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) damaged();
    stack_.push_back(found->second);
  }

  Bytes& bytes_;
  Index work_ = 0;
  Index position_ = 0;
  Pickle pickle_;
  Nodes stack_;
  std::vector<std::size_t> marks_;
  std::unordered_map<std::uint64_t, PickleNode*> memo_;
};

}  // namespace

const PickleNode* PickleNode::find(std::string_view key) const {
  // The state of an object with slots is a pair of dicts.
  std::vector<const PickleNode*> holders{this, state};
  if (state != nullptr && !state->keyed && state->items.size() == 2)
    holders.insert(holders.end(), state->items.begin(), state->items.end());
  for (const PickleNode* holder : holders) {
    for (std::size_t i = 0; holder != nullptr && holder->keyed && i < holder->items.size();
         i += 2) {
      if (holder->items[i]->text == key) return holder->items[i + 1];
    }
  }
  return nullptr;
}

const PickleNode& PickleNode::at(std::string_view key) const {
  const PickleNode* found = find(key);
  if (found == nullptr) throw InputError("its record has no '{}'", key);
  return *found;
}

const PickleNode& PickleNode::item(std::size_t position) const {
  if (position >= items.size()) throw InputError("its record is incomplete");
  return *items[position];
}

const PickleNode& PickleNode::argument(std::size_t position) const {
  if (arguments == nullptr) throw InputError("its record is incomplete");
  return arguments->item(position);
}

Index PickleNode::as_integer() const {
  if (kind != Kind::integer) throw InputError("a size, stride or offset is not an integer");
  return integer;
}

Shape PickleNode::as_shape() const {
  Shape values;
  for (const PickleNode* each : (function() == "torch.Size" ? argument(0) : *this).items)
    values.push_back(each->as_integer());
  return values;
}

Pickle parse_pickle(Bytes& rest) { return PickleMachine(rest).run(); }

}  // namespace shardiff
