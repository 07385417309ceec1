#include "shardiff/io/pickle.hpp"

#include <algorithm>
#include <unordered_map>

#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

using NodeKind = PickleNode::Kind;
using Nodes = std::vector<PickleNode*>;

// Opcodes are named as in Python's pickletools.
class PickleMachine {
 public:
  explicit PickleMachine(Bytes bytes) : bytes_(std::move(bytes)) {}

  Pickle run() && {
    for (auto code = number(1); code != '.'; code = number(1)) {
      if (!read_scalar(code) && !build_container(code) && !build_object(code) &&
          !manage_stack(code)) {
        throw InputError("its pickle has the unsupported opcode {:#04x} at byte {}", code,
                         position_ - 1);
      }
    }
    pickle_.root = pop();
    return std::move(pickle_);
  }

 private:
  bool read_scalar(std::uint64_t code) {
    switch (code) {
      case 'N':
        push(NodeKind::other);
        break;  // NONE
      case 0x88:
        push(NodeKind::integer)->integer = 1;
        break;  // NEWTRUE
      case 0x89:
        push(NodeKind::integer);
        break;  // NEWFALSE
      case 'K':
        push_integer(number(1));
        break;  // BININT1
      case 'M':
        push_integer(number(2));
        break;  // BININT2
      case 'J':
        push_signed(4);
        break;  // BININT
      case 0x8a:
        push_signed(number(1));
        break;  // LONG1
      case 0x8b:
        push_signed(number(4));
        break;  // LONG4
      case 'G':
        push(NodeKind::other)->text =
            fmt::format("{}", std::bit_cast<double>(__builtin_bswap64(number(8))));
        break;  // BINFLOAT
      case 'U':
      case 'C':
      case 0x8c:
        push_text(1);
        break;  // short strings and bytes
      case 'T':
      case 'B':
      case 'X':
        push_text(4);
        break;
      case 0x8d:
      case 0x8e:
      case 0x96:
        push_text(8);
        break;
      default:
        return false;
    }
    return true;
  }

  bool build_container(std::uint64_t code) {
    switch (code) {
      case ')':
      case ']':
      case 0x8f:
        push(NodeKind::sequence);
        break;  // empty tuple, list, set
      case '}':
        push(NodeKind::dict)->keyed = true;
        break;  // EMPTY_DICT
      case 't':
      case 'l':
      case 0x91:
        push_sequence(pop_to_mark());
        break;  // TUPLE, LIST, FROZENSET
      case 0x85:
      case 0x86:
      case 0x87:
        push_sequence(pop_many(code - 0x84));
        break;  // TUPLE1 to TUPLE3
      case 'a':
        extend(pop_many(1), false);
        break;  // APPEND
      case 'e':
      case 0x90:
        extend(pop_to_mark(), false);
        break;  // APPENDS, ADDITEMS
      case 's':
        extend(pop_many(2), true);
        break;  // SETITEM
      case 'u':
        extend(pop_to_mark(), true);
        break;  // SETITEMS
      default:
        return false;
    }
    return true;
  }

  bool build_object(std::uint64_t code) {
    switch (code) {
      case 'c': {  // GLOBAL
        const std::string module = line();
        push_global(module, line());
        break;
      }
      case 0x93: {  // STACK_GLOBAL
        const Nodes names = pop_many(2);
        push_global(names[0]->text, names[1]->text);
        break;
      }
      case 'R':
      case 0x81:
      case 0x92: {  // REDUCE, NEWOBJ, NEWOBJ_EX
        const Nodes parts = pop_many(code == 0x92 ? 3 : 2);
        PickleNode* call = push(NodeKind::call);
        call->callee = parts[0];
        call->arguments = parts[1];
        break;
      }
      case 'b': {  // BUILD
        PickleNode* state = pop();
        top()->state = state;
        break;
      }
      case 'Q': {  // BINPERSID
        PickleNode* id = pop();
        push(NodeKind::persistent)->arguments = id;
        break;
      }
      default:
        return false;
    }
    return true;
  }

  bool manage_stack(std::uint64_t code) {
    switch (code) {
      case 0x80:
        number(1);
        break;  // PROTO
      case 0x95:
        number(8);
        break;  // FRAME
      case '(':
        marks_.push_back(stack_.size());
        break;  // MARK
      case '0':
        pop();
        break;  // POP
      case '1':
        pop_to_mark();
        break;  // POP_MARK
      case '2':
        stack_.push_back(top());
        break;  // DUP
      case 'q':
        remember(number(1));
        break;  // BINPUT
      case 'r':
        remember(number(4));
        break;  // LONG_BINPUT
      case 0x94:
        remember(memo_.size());
        break;  // MEMOIZE
      case 'h':
        recall(number(1));
        break;  // BINGET
      case 'j':
        recall(number(4));
        break;  // LONG_BINGET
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
    push(NodeKind::text)->text = take(number(length_bytes)).text();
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

  Bytes bytes_;
  Index position_ = 0;
  Pickle pickle_;
  Nodes stack_;
  std::vector<std::size_t> marks_;
  std::unordered_map<std::uint64_t, PickleNode*> memo_;
};

}  // namespace

Pickle parse_pickle(const Bytes& bytes) {
  require_header_within_limit(static_cast<std::uint64_t>(bytes.size));
  return PickleMachine(bytes).run();
}

}  // namespace shardiff
